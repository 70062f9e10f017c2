#include "control/control_plane.hpp"

#include <cerrno>

namespace plait {

void ControlPlane::submit(Request request) {
  const MutexLock lock(mutex_);
  if (is_stopped_) return;
  requests_.push_back(std::move(request));
  has_unsent_ = true;
  doorbell_.ring();
}

bool ControlPlane::is_flushed() {
  const MutexLock lock(mutex_);
  return !has_unsent_ || is_stopped_;
}

int ControlPlane::dial_error(uint32_t peer) {
  const MutexLock lock(mutex_);
  return dial_errors_.contains(peer) ? dial_errors_[peer] : 0;
}

bool ControlPlane::lacks_descriptors() {
  constexpr Duration transient = std::chrono::milliseconds(300);
  const MutexLock lock(mutex_);
  return lacks_descriptors_since_ && Clock::now() > *lacks_descriptors_since_ + transient;
}

void ControlPlane::allow_spare_descriptor() {
  const MutexLock lock(mutex_);
  may_free_spare_ = true;
}

bool ControlPlane::free_spare_descriptor() {
  const MutexLock lock(mutex_);
  if (!may_free_spare_ || spare_descriptor_.fd() < 0) return false;
  spare_descriptor_ = Doorbell(Fd{});
  return true;
}

int ControlPlane::doorbell_fd() {
  const MutexLock lock(mutex_);
  return doorbell_.fd();
}

std::vector<ControlPlane::Request> ControlPlane::take_requests() {
  const MutexLock lock(mutex_);
  if (!is_stopped_) doorbell_.clear();
  return std::exchange(requests_, {});
}

void ControlPlane::set_has_unsent(bool has_unsent) {
  const MutexLock lock(mutex_);
  has_unsent_ = has_unsent || !requests_.empty();
}

void ControlPlane::set_dial_error(uint32_t peer, int error) {
  const MutexLock lock(mutex_);
  error != 0 ? void(dial_errors_[peer] = error) : void(dial_errors_.erase(peer));
}

void ControlPlane::record_new_socket(int error) {
  const MutexLock lock(mutex_);
  if (error != EMFILE && error != ENFILE) {
    lacks_descriptors_since_.reset();
  } else if (!lacks_descriptors_since_) {
    lacks_descriptors_since_ = Clock::now();
  }
}

void ControlPlane::stop() {
  const MutexLock lock(mutex_);
  is_stopped_ = true;
  doorbell_.ring();
}

bool ControlPlane::is_stopped() {
  const MutexLock lock(mutex_);
  return is_stopped_;
}

void ControlPlane::close_descriptors() {
  const MutexLock lock(mutex_);
  spare_descriptor_ = Doorbell(Fd{});
  doorbell_ = Doorbell(Fd{});
}

}  // namespace plait
