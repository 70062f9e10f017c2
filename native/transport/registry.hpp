// The transports that carry frames where memory is not shared. PLAIT_TRANSPORT names one.
//
// To add one, write a `Link` in a new file of this folder, and end it with a `Registration`, as
// tcp.cpp does. The link starts from a connected socket whose other end has proved that it is the
// peer. It may carry the frames there, or only set up a way of its own. It must queue a frame that
// is sent without room, since multicast's repairs do not wait for any.
#pragma once

#include <map>
#include <string_view>

#include "system/system.hpp"
#include "transport/link.hpp"

namespace plait {

using LinkMaker = std::unique_ptr<Link> (*)(Fd socket);

inline std::map<std::string_view, LinkMaker>& transports() {
  static std::map<std::string_view, LinkMaker> by_name;
  return by_name;
}

template <class NewLink>
struct Registration {
  explicit Registration(const char* name) noexcept {
    transports()[name] = [](Fd socket) -> std::unique_ptr<Link> {
      return std::make_unique<NewLink>(std::move(socket));
    };
  }
};

}  // namespace plait
