// The programs that Python has chosen for a communicator, so that later calls need no Python.
#pragma once

#include "engine/core/program.hpp"

namespace plait {

// Half precision has choices of its own, since it must round once and float16 may be widened.
enum class Precision : uint8_t { other, bfloat16, float16 };

inline Precision precision_of(const DType& dtype) {
  if (dtype.scalar == Scalar::float16) return Precision::float16;
  return dtype.scalar == Scalar::bfloat16 ? Precision::bfloat16 : Precision::other;
}

class Routes {
 public:
  // The program for blocks of `least` to `most` bytes.
  struct Route {
    size_t least;
    size_t most;
    std::shared_ptr<const Program> program;
    std::string name;  // that a call gives as its algorithm; empty for plait's own choice
    bool takes_uneven;
  };

  void add(Kind kind, Precision precision, uint32_t root, Route route) {
    auto& by_root = routes_.at(static_cast<size_t>(kind)).at(static_cast<size_t>(precision));
    if (root >= by_root.size()) by_root.resize(root + size_t{1});
    by_root[root].push_back(std::move(route));
  }

  // Null if Python has yet to choose.
  [[nodiscard]] const Program* find(const Call& call, std::string_view algorithm) const {
    const Route* route = route_of(call, algorithm);
    return route != nullptr ? route->program.get() : nullptr;
  }

  // Where plait's own choice cannot take uneven counts, `direct` runs.
  [[nodiscard]] const Program* find_uneven(const Call& call, std::string_view algorithm) const {
    if (call.kind == Kind::alltoall) return algorithm.empty() ? uneven_alltoall_.get() : nullptr;
    const Route* route = route_of(call, algorithm);
    if (route != nullptr && !route->takes_uneven && algorithm.empty())
      route = route_of(call, "direct");
    return route != nullptr && route->takes_uneven ? route->program.get() : nullptr;
  }

  // It has one route, whatever the counts. The first stays, since a call in flight may be using it.
  void add_uneven_alltoall(std::shared_ptr<const Program> program) {
    if (!uneven_alltoall_) uneven_alltoall_ = std::move(program);
  }

 private:
  [[nodiscard, gnu::always_inline]] const Route* route_of(const Call& call,
                                                          std::string_view algorithm) const {
    const auto& by_root =
        routes_[static_cast<size_t>(call.kind)][static_cast<size_t>(precision_of(*call.dtype))];
    if (call.root >= by_root.size()) return nullptr;
    const size_t bytes = call.count * call.dtype->item_bytes;
    for (const Route& route : by_root[call.root]) {
      if (route.least <= bytes && bytes <= route.most && route.name == algorithm) return &route;
    }
    return nullptr;
  }

  std::array<std::array<std::vector<std::vector<Route>>, 3>, kind_names.size()> routes_;
  std::shared_ptr<const Program> uneven_alltoall_;
};

}  // namespace plait
