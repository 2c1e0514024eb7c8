"""Dataset's methods that explain a pipeline."""

from torch_poc.dataset.base import Base
from torch_poc.iterator.explain import explain


class Asking(Base):
    def explain(self) -> None:
        """Print the plan: each step's elements, count and device, and where and when its work is done.

        Below the table come the steps whose restore is not bounded, and those that ranks and torch's workers
        repeat. Nothing is read or called. A notebook shows the same for a dataset that ends a cell.

        Example:
            >>> tp.range(10).batch(4).explain()
            #  step                             element   count  device  notes
            1  range(start=0, stop=10, step=1)  int64        10  cpu     deferred: fused into step 2
            2  batch(batch_size=4)              int64[?]      3  cpu     deferred to the loop
        """
        print(explain(self.node).text())

    def _repr_html_(self) -> str:
        return explain(self.node).html()
