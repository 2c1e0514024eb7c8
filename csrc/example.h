// tf.train.Example and SequenceExample, read as protobuf reads them, in two passes: `locate` finds, checks and counts
// the wanted features, and once their memory is chosen `extract` writes them.
#pragma once

#include <algorithm>
#include <unordered_map>

#include "bytes.h"

namespace records {

// The fields of one message.
class Wire {
 public:
  enum Type { kVarint = 0, kFixed64 = 1, kDelimited = 2, kGroup = 3, kGroupEnd = 4, kFixed32 = 5 };
  static constexpr uint64_t tag(uint64_t number, Type type) { return number << 3 | type; }

  // `sound` turns false at the first malformed byte, in this message or in any other that shares it.
  Wire(Bytes message, bool& sound) : next_(message.data()), end_(next_ + message.size()), sound_(sound) {}

  // Moves to the next field, and sets `field` to its tag and `value` to its bytes. Groups are skipped whole.
  __attribute__((always_inline)) bool next() {
    for (int64_t depth = 0; next_ < end_ || depth;) {
      if (!varint(field) || field < 8 || field >> 32) return sound_ = false;
      const char* start = next_;
      uint64_t size = 0;
      if ((field & 7) == kDelimited) {
        if (!varint(size)) return sound_ = false;
        start = next_;
      } else if (!other(size, depth)) {
        return sound_ = false;
      }
      if (size > uint64_t(end_ - next_)) return sound_ = false;
      next_ += size;
      value = Bytes(start, next_ - start);
      if (!depth) return true;
    }
    return false;
  }

  __attribute__((always_inline)) bool varint(uint64_t& number) {
    if (__builtin_expect(next_ < end_ && uint8_t(*next_) < 0x80, true)) return number = uint8_t(*next_++), true;
    number = 0;
    for (int shift = 0; shift < 70 && next_ < end_; shift += 7) {
      const uint8_t byte = *next_++;
      number |= uint64_t(byte & 0x7F) << shift;
      if (byte < 0x80) return true;
    }
    return false;
  }

  uint64_t field = 0;
  Bytes value;

 private:
  __attribute__((always_inline)) bool other(uint64_t& size, int64_t& depth) {
    uint64_t ignored;
    switch (field & 7) {
      case kVarint: return varint(ignored);
      case kFixed64: return size = 8, true;
      case kFixed32: return size = 4, true;
      case kGroup: return ++depth, true;
      case kGroupEnd: return --depth >= 0;
    }
    return false;
  }

  const char *next_, *end_;
  bool& sound_;
};

constexpr uint64_t kFirst = Wire::tag(1, Wire::kDelimited), kSecond = Wire::tag(2, Wire::kDelimited);

// torch_poc/formats/example_parser.py has the same numbers. Kinds are a Feature's field numbers.
enum Kind : int64_t { kNoKind, kBytes, kFloat, kInt64 };
enum Form : int64_t { kFixed, kVariable, kFixedSteps, kVariableSteps };
enum Fault : int64_t { kNoFault, kMalformed, kMissing, kWrongKind, kWrongCount };

struct Wanted {
  Bytes key;
  Kind kind;
  Form form;
  int64_t unit;    // The count of values; for variable forms, what the count is a multiple of.
  Bytes fallback;  // A map entry that stands in for a missing one. Empty if there is none.

  bool has_steps() const { return form >= kFixedSteps; }
  bool fits(int64_t count) const { return form == kFixed || form == kFixedSteps ? count == unit : count % unit == 0; }
};

// Calls `visit(entry, key)` for each entry of a record's map of features, or of feature lists.
template <typename Visit>
void each_entry(Bytes record, bool lists, bool& sound, Visit visit) {
  for (Wire example(record, sound); example.next();) {
    if (example.field != (lists ? kSecond : kFirst)) continue;
    for (Wire map(example.value, sound); map.next();) {
      if (map.field != kFirst) continue;
      Bytes key;
      for (Wire entry(map.value, sound); entry.next();) key = entry.field == kFirst ? entry.value : key;
      visit(map.value, key);
    }
  }
}

// Calls `visit(message)` for each value of a map entry. Protobuf merges them, should there be several.
template <typename Visit>
void each_value(Bytes entry, bool& sound, Visit visit) {
  for (Wire wire(entry, sound); wire.next();) {
    if (wire.field == kSecond) visit(wire.value);
  }
}

// Calls `visit(feature)` for each step of a feature list's entry.
template <typename Visit>
void each_step(Bytes entry, bool& sound, Visit visit) {
  each_value(entry, sound, [&](Bytes list) {
    for (Wire steps(list, sound); steps.next();) {
      if (steps.field == kFirst) visit(steps.value);
    }
  });
}

// Calls `visit(kind, list)` for each list of a Feature.
template <typename Visit>
void each_list(Bytes feature, bool& sound, Visit visit) {
  for (Wire wire(feature, sound); wire.next();) {
    if ((wire.field & 7) == Wire::kDelimited && wire.field >> 3 <= kInt64) visit(Kind(wire.field >> 3), wire.value);
  }
}

// Calls `visit(run)` for each run of a list: a string, or numbers end to end. An unpacked number is a run of one.
template <typename Visit>
void each_run(Kind kind, Bytes list, bool& sound, Visit visit) {
  const uint64_t unpacked = kind == kBytes ? kFirst : Wire::tag(1, kind == kFloat ? Wire::kFixed32 : Wire::kVarint);
  for (Wire wire(list, sound); wire.next();) {
    if (wire.field == kFirst || wire.field == unpacked) visit(wire.value);
  }
}

// The top bit of each byte that ends a varint.
inline uint64_t last_bytes(uint64_t word) { return ~word & 0x8080808080808080u; }

inline int64_t count_in(Kind kind, Bytes run, bool& sound) {
  if (kind == kBytes) return 1;
  if (kind == kFloat) return sound &= run.size() % 4 == 0, run.size() / 4;
  int64_t count = 0, length = 0;  // Of the unfinished number. None has over ten bytes.
  for (; run.size() >= 8; run.remove_prefix(8)) {
    const uint64_t ends = last_bytes(load<uint64_t>(run.data()));
    sound &= length + (ends ? __builtin_ctzll(ends) / 8 : 8) < 10;
    length = ends ? __builtin_clzll(ends) / 8 : length + 8;
    count += (ends >> 7) * 0x0101010101010101u >> 56;
  }
  for (const uint8_t byte : run) {
    count += byte < 0x80;
    length = (length + 1) * (byte >> 7);
    sound &= length < 10;
  }
  return sound &= length == 0, count;
}

// Writes the values of a run that `count_in` has passed. A string is written as its address and size.
inline char* write_run(Kind kind, Bytes run, char* to) {
  const auto put = [&](auto value) { std::memcpy(to, &value, sizeof value), to += sizeof value; };
  if (kind == kBytes) {
    put(address(run.data())), put(int64_t(run.size()));
  } else if (kind == kInt64) {
    bool sound = true;
    uint64_t number;
    // Lengths of varints defeat branch prediction, so each is cut from a word, and its seven-bit groups closed up.
    for (uint64_t ends; run.size() >= 8 && (ends = last_bytes(number = load<uint64_t>(run.data())));) {
      number &= ends ^ (ends - 1);
      number = (number & 0x007F007F007F007Fu) | (number & 0x7F007F007F007F00u) >> 1;
      number = (number & 0x00003FFF00003FFFu) | (number & 0x3FFF00003FFF0000u) >> 2;
      put((number & 0x0FFFFFFFu) | (number & 0x0FFFFFFF00000000u) >> 4);
      run.remove_prefix(__builtin_ctzll(ends) / 8 + 1);
    }
    for (Wire wire(run, sound); wire.varint(number);) put(number);
  } else if (run.size() == sizeof(float)) {
    put(load<uint32_t>(run.data()));
  } else if (!run.empty()) {
    std::memcpy(to, run.data(), run.size()), to += run.size();
  }
  return to;
}

// What a Feature holds. Lists of one kind add up, and a list of another kind replaces them.
struct Tally {
  Kind kind = kNoKind;
  int64_t count = 0, runs = 0;
  Bytes last_run;
  const char* first_list = nullptr;

  __attribute__((flatten)) void add(Bytes feature, bool& sound) {
    each_list(feature, sound, [&](Kind own, Bytes list) {
      if (own != kind) *this = {own, 0, 0, {}, list.data()};
      each_run(kind, list, sound, [&](Bytes run) { count += count_in(kind, run, sound), ++runs, last_run = run; });
    });
  }

  char* write(Bytes feature, char* to) const {
    bool sound = true;
    each_list(feature, sound, [&](Kind, Bytes list) {
      if (list.data() >= first_list) each_run(kind, list, sound, [&](Bytes run) { to = write_run(kind, run, to); });
    });
    return to;
  }
};

__attribute__((flatten)) inline Tally tally_entry(Bytes entry, bool& sound) {
  Tally tally;
  each_value(entry, sound, [&](Bytes feature) { tally.add(feature, sound); });
  return tally;
}

// Where one feature of one record lies: its map entry, or its only run.
struct Slot {
  static constexpr int32_t kOneRun = -1, kFallback = -1;
  int32_t start;  // In the record; or kFallback.
  int32_t size;
  int32_t count;
  int32_t steps;  // Or kOneRun.
};

struct Verdict {
  Fault fault;
  int64_t feature;
  int64_t found;  // The kind or the count that was wrong.
};

class Locator {
 public:
  explicit Locator(const std::vector<Wanted>& wanted) : wanted_(wanted), entries_(wanted.size()) {
    for (size_t i = 0; i < wanted.size(); ++i) numbers_[wanted[i].has_steps()][wanted[i].key] = i;
  }

  // Fills a slot for each wanted feature.
  __attribute__((flatten)) Verdict locate(Bytes record, Slot* slots) {
    bool sound = record.size() <= INT32_MAX;  // Protobuf's own limit.
    std::fill(entries_.begin(), entries_.end(), Bytes());
    for (const bool lists : {false, true}) {
      size_t place = 0;
      if (lists && numbers_[lists].empty()) break;
      each_entry(record, lists, sound, [&](Bytes entry, Bytes key) {
        if (const int64_t i = number(lists, key, place++); i >= 0) entries_[i] = entry;  // The last one wins.
      });
    }
    for (size_t i = 0; i < wanted_.size() && sound; ++i) {
      int64_t found = 0;
      const Fault fault = wanted_[i].has_steps() ? steps(record, i, slots[i], sound, found)
                                                 : values(record, i, slots[i], sound, found);
      if (fault && sound) return {fault, int64_t(i), found};
    }
    return {sound ? kNoFault : kMalformed, 0, 0};
  }

 private:
  // Keys are short, and a call to memcmp costs more than the loop.
  static bool equal(Bytes a, Bytes b) {
    if (a.size() != b.size()) return false;
    size_t i = 0;
    while (i < a.size() && a[i] == b[i]) ++i;
    return i == a.size();
  }

  // Records mostly list their keys in one order, so the last record's key at this place is tried first.
  int64_t number(bool lists, Bytes key, size_t place) {
    auto& order = order_[lists];
    if (place == order.size()) order.push_back(-1);
    if (order[place] < 0 || !equal(wanted_[order[place]].key, key)) {
      const auto found = numbers_[lists].find(key);
      order[place] = found == numbers_[lists].end() ? -1 : found->second;
    }
    return order[place];
  }

  Fault values(Bytes record, size_t i, Slot& slot, bool& sound, int64_t& found) const {
    const Wanted& wanted = wanted_[i];
    Tally tally = tally_entry(entries_[i], sound);
    if (tally.kind == kNoKind) {
      if (wanted.fallback.empty()) return kMissing;
      tally = tally_entry(wanted.fallback, sound);
      slot = {Slot::kFallback, 0, int32_t(tally.count), 0};
    } else {
      const Bytes span = tally.runs == 1 ? tally.last_run : entries_[i];
      slot = {int32_t(span.data() - record.data()), int32_t(span.size()), int32_t(tally.count),
              tally.runs == 1 ? Slot::kOneRun : 0};
    }
    return judge(wanted, tally, found);
  }

  Fault steps(Bytes record, size_t i, Slot& slot, bool& sound, int64_t& found) const {
    const Wanted& wanted = wanted_[i];
    const bool absent = entries_[i].data() == nullptr;
    if (absent && wanted.fallback.empty()) return kMissing;
    slot = {absent ? Slot::kFallback : int32_t(entries_[i].data() - record.data()), int32_t(entries_[i].size()), 0, 0};
    Fault fault = kNoFault;
    each_step(absent ? wanted.fallback : entries_[i], sound, [&](Bytes feature) {
      Tally tally;
      tally.add(feature, sound);
      slot.count += tally.count, ++slot.steps;
      fault = fault ? fault : judge(wanted, tally, found);
    });
    return fault;
  }

  static Fault judge(const Wanted& wanted, const Tally& tally, int64_t& found) {
    if (tally.kind != kNoKind && tally.kind != wanted.kind) return found = tally.kind, kWrongKind;
    return found = tally.count, wanted.fits(tally.count) ? kNoFault : kWrongCount;
  }

  const std::vector<Wanted>& wanted_;
  std::unordered_map<Bytes, int64_t> numbers_[2];
  std::vector<int64_t> order_[2];
  std::vector<Bytes> entries_;
};

// Where the next values of one feature go, and for kVariableSteps each step's count.
struct Sink {
  char* values;
  int64_t* counts;
};

// Writes one feature of a record in which `locate` has found no fault.
__attribute__((flatten)) inline void extract(Bytes record, const Wanted& wanted, const Slot& slot, Sink& sink) {
  const Bytes span = slot.start == Slot::kFallback ? wanted.fallback : Bytes(record.data() + slot.start, slot.size);
  bool sound = true;
  if (slot.steps == Slot::kOneRun) {
    sink.values = write_run(wanted.kind, span, sink.values);
  } else if (wanted.has_steps()) {
    each_step(span, sound, [&](Bytes feature) {
      Tally tally;
      tally.add(feature, sound);
      sink.values = tally.write(feature, sink.values);
      if (wanted.form == kVariableSteps) *sink.counts++ = tally.count;
    });
  } else {
    const Tally tally = tally_entry(span, sound);
    each_value(span, sound, [&](Bytes feature) { sink.values = tally.write(feature, sink.values); });
  }
}

// Calls `visit(key, kind, is_list)` for every entry of a record. A list's kind is that of its first step that has one.
template <typename Visit>
void each_key(Bytes record, Visit visit) {
  bool sound = true;
  each_entry(record, false, sound, [&](Bytes entry, Bytes key) { visit(key, tally_entry(entry, sound).kind, false); });
  each_entry(record, true, sound, [&](Bytes entry, Bytes key) {
    Tally tally;
    each_step(entry, sound, [&](Bytes feature) { tally.kind ? void() : tally.add(feature, sound); });
    visit(key, tally.kind, true);
  });
}

}  // namespace records
