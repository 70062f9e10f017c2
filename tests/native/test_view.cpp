// Random lists of strided arrays, against a table of where each byte lies.
#include <algorithm>
#include <array>

#include "bytes.hpp"
#include "check.hpp"
#include "kernels/view.hpp"

namespace plait::testing {
namespace {

struct Scene {
  explicit Scene(std::mt19937& random) : memory(random_bytes(3 * room, random)) {
    constexpr std::array<size_t, 6> widths{1, 2, 3, 4, 8, 16};
    const size_t item_bytes = widths[random() % widths.size()];
    for (size_t array = random() % 3; array < 3; ++array) append(array * room, item_bytes, random);
  }

  // Axes may be empty, permuted, padded, stepped or reversed.
  void append(size_t start, size_t item_bytes, std::mt19937& random) {
    std::vector<View::Axis> axes(random() % 4);
    size_t reach = item_bytes;
    for (size_t i = axes.size(); i-- > 0;) {
      const size_t extent = random() % 20 == 0 ? 0 : 1 + random() % 4;
      const size_t stride = reach + (random() % 3 == 0 ? item_bytes : 0);
      const bool reversed = extent > 0 && random() % 5 == 0;
      if (reversed) start += (extent - 1) * stride;
      axes[i] = {extent, static_cast<ptrdiff_t>(stride) * (reversed ? -1 : 1)};
      reach = stride * std::max<size_t>(extent, 1);
    }
    if (random() % 4 == 0) std::ranges::shuffle(axes, random);
    view.append(&memory[start], item_bytes, axes);
    list(start, item_bytes, axes);
  }

  void list(size_t start, size_t item_bytes, std::span<const View::Axis> axes) {
    if (axes.empty()) {
      for (size_t i = 0; i < item_bytes; ++i) places.push_back(start + i);
      return;
    }
    for (size_t i = 0; i < axes[0].extent; ++i) {
      list(start + i * axes[0].stride, item_bytes, axes.subspan(1));
    }
  }

  static constexpr size_t room = 2400;
  Bytes memory;
  View view;
  std::vector<size_t> places;
};

TEST(views_address_bytes_in_logical_order) {
  int located = 0;
  for (unsigned seed = 0; seed < 1000; ++seed) {
    current_case = "seed " + std::to_string(seed);
    std::mt19937 random(seed);
    Scene scene(random);
    const size_t total = scene.places.size();
    CHECK(scene.view.bytes() == total);
    for (int turn = 0; total > 0 && turn < 8; ++turn) {
      const size_t offset = turn == 0 ? 0 : random() % total;
      const size_t bytes = turn == 0 ? total : 1 + random() % (total - offset);
      const auto places = std::span(scene.places).subspan(offset, bytes);

      Bytes packed(bytes);
      scene.view.pack(offset, bytes, packed.data());
      for (size_t i = 0; i < bytes; ++i) CHECK(packed[i] == scene.memory[places[i]]);

      if (const std::byte* place = scene.view.locate(offset, bytes)) {
        for (size_t i = 0; i < bytes; ++i) CHECK(place + i == &scene.memory[places[i]]);
        ++located;
      }

      packed = random_bytes(bytes, random);
      Bytes expected = scene.memory;
      for (size_t i = 0; i < bytes; ++i) expected[places[i]] = packed[i];
      scene.view.unpack(offset, bytes, packed.data());
      CHECK(scene.memory == expected);
    }
  }
  CHECK(located > 0);
}

TEST(views_of_contiguous_arrays_are_flat) {
  Bytes memory(24);
  View view;
  view.append(memory.data(), 4, std::array<View::Axis, 3>{{{2, 12}, {1, -99}, {3, 4}}});
  CHECK(view.flat() == memory.data() && view.bytes() == 24);
}

}  // namespace
}  // namespace plait::testing
