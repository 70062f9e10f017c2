// What the engine's threads and the control thread pass to each other.
//
// It has a lock of its own, so that asking for a link or posting a message never waits for I/O.
// The engine's lock may be held when this one is taken, and never the other way round.
#pragma once

#include <map>

#include "control/control_message.hpp"
#include "system/mutex.hpp"

namespace plait {

class ControlPlane {
 public:
  struct Request {
    uint32_t peer;
    std::vector<std::byte> message;  // empty in a request for a link
  };

  // For the engine.
  void request_link(uint32_t peer) { submit({peer, {}}); }
  // Posting also makes this rank watch the peer's life from then on.
  void post(uint32_t peer, const ControlMessage& message) { submit({peer, message.encode()}); }
  // Whether every message has been handed to the kernel, or its peer is gone.
  [[nodiscard]] bool is_flushed() PLAIT_EXCLUDES(mutex_);
  // Why the peer cannot be dialled at present, as an errno, or zero.
  [[nodiscard]] int dial_error(uint32_t peer) PLAIT_EXCLUDES(mutex_);
  // Whether this process has for a while had no file descriptor for a new connection.
  [[nodiscard]] bool lacks_descriptors() PLAIT_EXCLUDES(mutex_);
  // One is kept spare, so that a peer can be told of that. The others hear it from there.
  void allow_spare_descriptor() PLAIT_EXCLUDES(mutex_);

  // For the control thread.
  [[nodiscard]] int doorbell_fd() PLAIT_EXCLUDES(mutex_);
  std::vector<Request> take_requests() PLAIT_EXCLUDES(mutex_);
  void set_has_unsent(bool has_unsent) PLAIT_EXCLUDES(mutex_);
  void set_dial_error(uint32_t peer, int error) PLAIT_EXCLUDES(mutex_);
  // `error` is that of the latest try to make a socket, or zero.
  void record_new_socket(int error) PLAIT_EXCLUDES(mutex_);
  // Closes the spare descriptor if that is allowed, and returns whether it has.
  bool free_spare_descriptor() PLAIT_EXCLUDES(mutex_);

  // Wakes the control thread, which then ends. Later requests are dropped.
  void stop() PLAIT_EXCLUDES(mutex_);
  [[nodiscard]] bool is_stopped() PLAIT_EXCLUDES(mutex_);
  // Once that thread has ended.
  void close_descriptors() PLAIT_EXCLUDES(mutex_);

 private:
  void submit(Request request) PLAIT_EXCLUDES(mutex_);

  Mutex mutex_;
  Doorbell doorbell_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Request> requests_ PLAIT_GUARDED_BY(mutex_);
  bool has_unsent_ PLAIT_GUARDED_BY(mutex_) = false;
  bool is_stopped_ PLAIT_GUARDED_BY(mutex_) = false;
  std::map<uint32_t, int> dial_errors_ PLAIT_GUARDED_BY(mutex_);
  Doorbell spare_descriptor_ PLAIT_GUARDED_BY(mutex_);
  bool may_free_spare_ PLAIT_GUARDED_BY(mutex_) = false;
  std::optional<Time> lacks_descriptors_since_ PLAIT_GUARDED_BY(mutex_);
};

}  // namespace plait
