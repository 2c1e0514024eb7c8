"""Images: a folder of them as a source, and the step that decodes them.

A `Recipe` turns each image's size and key into a view of it, in Python and for a whole batch at once. `Work` states
the views as jobs for one kernel, which `cpu` or `gpu` feeds with pixels. So both devices cut the same crops.
"""
