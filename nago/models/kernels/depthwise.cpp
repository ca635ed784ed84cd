// Depthwise convolution of channels-last float32 maps on the CPU. oneDNN's backward pass takes many times as long.
// Several images are worked on together. They share each tap and its bounds, and their sums do not wait for each other.
#include <omp.h>

#include <algorithm>
#include <type_traits>
#include <vector>

#include "numbers.h"

namespace {

constexpr i64 TOGETHER = 4;

// `taps` are (kernel, kernel, channels). The result has `rows` and `columns`.
struct Shape {
  i64 images, height, width, channels, rows, columns, kernel, stride, padding, threads;

  i64 map_size() const { return height * width * channels; }
  i64 result_size() const { return rows * columns * channels; }

  // The place in the map that a tap reads for the result at `place`. It may lie in the padding.
  i64 source(i64 place, i64 tap) const { return place * stride - padding + tap; }
};

// Along one side: a tap, and the place that it reads.
struct Link {
  i64 tap, place;
};
using Links = std::vector<std::vector<Link>>;

// For each place of the result, its links to the map; or `backward`, for each place of the map, those to the result.
Links links_of(const Shape& s, i64 side, i64 results, bool backward) {
  Links links(backward ? side : results);
  for (i64 place = 0; place < results; ++place)
    for (i64 tap = 0; tap < s.kernel; ++tap) {
      const i64 from = s.source(place, tap);
      if (from >= 0 && from < side) links[backward ? from : place].push_back({tap, backward ? place : from});
    }
  return links;
}

// Calls visit(first image, std::integral_constant of their number) for all images, on all threads.
template <class Visit>
void each_group(const Shape& s, Visit visit) {
  const i64 groups = s.images / TOGETHER;
#pragma omp parallel for schedule(static) num_threads(s.threads)
  for (i64 group = 0; group < groups + s.images % TOGETHER; ++group) {
    if (group < groups)
      visit(group * TOGETHER, std::integral_constant<i64, TOGETHER>{});
    else
      visit(groups * TOGETHER + group - groups, std::integral_constant<i64, 1>{});
  }
}

// The convolution, or `backward` the gradient of its input.
void gather(const Shape& s, const float* from, const float* taps, float* to, bool backward) {
  const Links down = links_of(s, s.height, s.rows, backward), along = links_of(s, s.width, s.columns, backward);
  const i64 C = s.channels, from_width = backward ? s.columns : s.width;
  const i64 from_size = backward ? s.result_size() : s.map_size(), to_size = backward ? s.map_size() : s.result_size();
  each_group(s, [&](i64 first, auto count) {
    const float* x = from + first * from_size;
    float* y = to + first * to_size;
    for (const auto& rows : down)
      for (const auto& columns : along) {
        each(C, [&](auto kind, i64 c) {
          decltype(kind) sums[TOGETHER]{};
          for (const Link row : rows)
            for (const Link column : columns) {
              const auto weight = read(kind, taps + (row.tap * s.kernel + column.tap) * C + c);
              const float* source = x + (row.place * from_width + column.place) * C + c;
              for (i64 i = 0; i < count; ++i) sums[i] += weight * read(kind, source + i * from_size);
            }
          for (i64 i = 0; i < count; ++i) write(y + i * to_size + c, sums[i]);
        });
        y += C;
      }
  });
}

// `d_taps` is (threads, kernel, kernel, channels), and starts as zeros. Each thread adds to its own.
void correlate(const Shape& s, const float* grads, const float* maps, float* d_taps) {
  const Links down = links_of(s, s.height, s.rows, false);
  const i64 C = s.channels, map_size = s.map_size(), result_size = s.result_size();
  each_group(s, [&](i64 first, auto count) {
    float* own = d_taps + omp_get_thread_num() * s.kernel * s.kernel * C;
    std::vector<float> of_row(C);
    for (i64 row = 0; row < s.rows; ++row)
      for (const Link link : down[row])
        for (i64 tap = 0; tap < s.kernel; ++tap) {
          i64 begin = 0, end = s.columns;
          while (begin < end && s.source(begin, tap) < 0) ++begin;
          while (begin < end && s.source(end - 1, tap) >= s.width) --end;
          const float *x = maps + first * map_size + link.place * s.width * C;
          const float *g = grads + first * result_size + row * s.columns * C;
          each(C, [&](auto kind, i64 c) {
            decltype(kind) sums[TOGETHER]{};
            for (i64 column = begin; column < end; ++column)
              for (i64 i = 0; i < count; ++i)
                sums[i] += read(kind, g + i * result_size + column * C + c) *
                           read(kind, x + i * map_size + s.source(column, tap) * C + c);
            for (i64 i = 1; i < count; ++i) sums[0] += sums[i];
            write(&of_row[c], sums[0]);
          });
          float* total = own + (link.tap * s.kernel + tap) * C;
          for (i64 c = 0; c < C; ++c) total[c] += of_row[c];
        }
  });
}

}  // namespace

extern "C" {

void nago_depthwise(const Shape* s, const float* maps, const float* taps, float* results) {
  gather(*s, maps, taps, results, false);
}

void nago_depthwise_backward(const Shape* s, const float* grads, const float* maps, const float* taps, float* d_maps,
                             float* d_taps) {
  gather(*s, grads, taps, d_maps, true);
  correlate(*s, grads, maps, d_taps);
}
}
