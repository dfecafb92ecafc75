// Which pixel each tap of a direct convolution reads. The tables come from Python: nothing here
// knows of padding, stride, dilation or transposition.
#pragma once
#include <array>
#include <cstdint>
#include <vector>

namespace uffc {

// Some rows or columns of the output, which have the same taps along that axis.
struct Band {
  std::vector<int> taps;     // as offsets among a filter's
  std::vector<int> targets;  // the rows or columns
  std::vector<int> sources;  // [targets, taps]: what each reads; -1 for zeros
};

// The outputs where two bands cross, numbered by image, then row, then column.
class Crossing {
 public:
  Crossing(const Band& rows, const Band& columns, int batch, std::array<int, 2> source_size,
           std::array<int, 2> target_size)
      : rows_(rows), columns_(columns), batch_(batch), from_(source_size), to_(target_size) {}

  int64_t pixels() const { return int64_t{batch_} * height() * width(); }
  int taps() const { return rows_.taps.size() * columns_.taps.size(); }

  struct Tap {
    int down, across, in_filter;
  };
  Tap tap(int i) const {
    const int down = i / columns_.taps.size(), across = i % columns_.taps.size();
    return {down, across, rows_.taps[down] + columns_.taps[across]};
  }

  struct Place {
    int64_t image;
    int row, column;
  };
  Place place(int64_t i) const {
    return {i / width() / height(), int(i / width() % height()), int(i % width())};
  }
  void advance(Place& at) const {
    if (++at.column < width()) return;
    at.column = 0;
    if (++at.row == height()) at = {at.image + 1, 0, 0};
  }

  int64_t target(Place at) const {
    return (at.image * to_[0] + rows_.targets[at.row]) * to_[1] + columns_.targets[at.column];
  }
  // Negative for zeros.
  int64_t source(Place at, Tap tap) const {
    const int row = rows_.sources[at.row * rows_.taps.size() + tap.down];
    const int column = columns_.sources[at.column * columns_.taps.size() + tap.across];
    return (row | column) < 0 ? -1 : (at.image * from_[0] + row) * from_[1] + column;
  }

 private:
  int height() const { return rows_.targets.size(); }
  int width() const { return columns_.targets.size(); }

  Band rows_, columns_;
  int batch_;
  std::array<int, 2> from_, to_;
};

}  // namespace uffc
