// A group of ranks as this rank knows it: its members, and how far its collectives have come.
#pragma once

#include <atomic>
#include <deque>
#include <map>
#include <unordered_map>

#include "engine/core/call.hpp"
#include "engine/core/failure.hpp"
#include "engine/core/peer_table.hpp"

namespace plait {

struct Statistics {
  uint64_t calls = 0;
  const Name* last_algorithm = nullptr;
  std::array<uint64_t, 4> sent{};  // bytes, by `Medium`
  std::array<uint64_t, 4> received{};
  uint64_t shared = 0;  // of the bytes sent, those that were read in a shared array
};

// Takes a communicator's multicast frames.
class MulticastReceiver {
 public:
  virtual void on_frame(Peer& peer, const Frame& frame) = 0;

 protected:
  ~MulticastReceiver() = default;
};

class Communicator {
 public:
  // All members give the same `id`.
  Communicator(uint64_t id, uint32_t rank, std::vector<Peer*> members)
      : id_(id), rank_(rank), members_(std::move(members)) {}

  // These need no lock.
  [[nodiscard]] uint64_t id() const { return id_; }
  [[nodiscard]] uint32_t rank() const { return rank_; }
  [[nodiscard]] uint32_t size() const { return static_cast<uint32_t>(members_.size()); }
  [[nodiscard]] std::span<Peer* const> members() const { return members_; }
  [[nodiscard]] Peer& peer(uint32_t rank) const { return *members_[rank]; }
  // `size()` if it is no member.
  [[nodiscard]] uint32_t rank_of(const Peer& peer) const {
    uint32_t rank = 0;
    while (rank < size() && members_[rank] != &peer) ++rank;
    return rank;
  }
  [[nodiscard]] uint64_t failed_requests() const {
    return failed_requests_.load(std::memory_order_relaxed);
  }
  void count_failed_request() { ++failed_requests_; }
  // As with Gloo, a receive then takes a shorter message too, in any shape, and bytes match any
  // dtype.
  [[nodiscard]] bool has_loose_receives() const { return has_loose_receives_; }
  void loosen_receives() { has_loose_receives_ = true; }

  // Collectives are numbered in the order of issue, and run in that order.
  uint32_t issue() { return issued_++; }
  [[nodiscard]] uint32_t issued() const { return issued_; }
  void set_running(uint32_t sequence, uint32_t slice) { running_ = {sequence, slice}; }
  void set_idle() { running_.reset(); }
  [[nodiscard]] bool is_over(uint32_t sequence) const {
    return precedes(sequence, running_ ? running_->sequence : issued_);
  }
  // Whether that is a slice of the running collective that this rank has not reached.
  [[nodiscard]] bool is_later_slice(uint32_t sequence, uint32_t slice) const {
    return running_ && running_->sequence == sequence && precedes(running_->slice, slice);
  }

  // Null unless it is broken. Every operation then fails with this.
  [[nodiscard]] const Failure* failure() const { return failure_.get(); }
  void set_broken(const Failure& failure) { failure_ = std::make_unique<Failure>(failure); }
  [[nodiscard]] bool is_closing() const { return is_closing_; }
  void set_closing() { is_closing_ = true; }
  // How many collectives a member had issued when it closed the communicator, if it has.
  [[nodiscard]] std::optional<uint32_t> closed_by(const Peer& peer) const {
    const auto found = closed_by_.find(&peer);
    return found != closed_by_.end() ? std::optional(found->second) : std::nullopt;
  }
  void set_closed_by(const Peer& peer, uint32_t issued) { closed_by_[&peer] = issued; }

  [[nodiscard]] const Statistics& statistics() const { return statistics_; }
  void count_call() { ++statistics_.calls; }
  void set_last_algorithm(const Name* algorithm) { statistics_.last_algorithm = algorithm; }
  void count_sent(Medium medium, size_t bytes) {
    statistics_.sent[static_cast<size_t>(medium)] += bytes;
  }
  void count_shared(size_t bytes) { statistics_.shared += bytes; }
  void count_received(Medium medium, size_t bytes) {
    statistics_.received[static_cast<size_t>(medium)] += bytes;
  }

  [[nodiscard]] MulticastReceiver* multicast_receiver() const { return multicast_receiver_; }
  void set_multicast_receiver(MulticastReceiver* receiver) { multicast_receiver_ = receiver; }

 private:
  struct Progress {
    uint32_t sequence;
    uint32_t slice;
  };

  const uint64_t id_;
  const uint32_t rank_;
  const std::vector<Peer*> members_;
  uint32_t issued_ = 0;
  std::optional<Progress> running_;
  bool is_closing_ = false;
  std::unique_ptr<Failure> failure_;
  Statistics statistics_;
  std::atomic<uint64_t> failed_requests_ = 0;
  std::atomic<bool> has_loose_receives_ = false;
  std::map<const Peer*, uint32_t> closed_by_;
  MulticastReceiver* multicast_receiver_ = nullptr;
};

// The open communicators, and those lately closed. One that is neither has yet to be opened here.
class CommunicatorTable {
 public:
  void add(Communicator& communicator) { open_[communicator.id()] = &communicator; }
  void remove(const Communicator& communicator) {
    open_.erase(communicator.id());
    if (closed_.size() == max_remembered) closed_.pop_back();
    closed_.push_front({communicator.id(), communicator.issued()});
  }

  [[nodiscard]] Communicator* find(uint64_t id) const {
    const auto found = open_.find(id);
    return found == open_.end() ? nullptr : found->second;
  }
  [[nodiscard]] std::vector<Communicator*> all() const {
    std::vector<Communicator*> found;
    found.reserve(open_.size());
    for (const auto& [id, communicator] : open_) found.push_back(communicator);
    return found;
  }
  // How many collectives it has issued, whether it is open or closed.
  [[nodiscard]] std::optional<uint32_t> issued_by(uint64_t id) const {
    if (const Communicator* open = find(id)) return open->issued();
    for (const Closed& closed : closed_) {
      if (closed.id == id) return closed.issued;
    }
    return std::nullopt;
  }
  [[nodiscard]] bool is_closed(uint64_t id) const { return find(id) == nullptr && issued_by(id); }

 private:
  static constexpr size_t max_remembered = 1024;
  struct Closed {
    uint64_t id;
    uint32_t issued;
  };

  std::unordered_map<uint64_t, Communicator*> open_;
  std::deque<Closed> closed_;
};

}  // namespace plait
