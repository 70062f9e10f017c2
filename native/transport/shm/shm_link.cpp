// A link's set-up, and its zero-copy paths.
#include "transport/shm/shm_link.hpp"

#include <sys/uio.h>

#include <cerrno>
#include <system_error>

#include "kernels/cpu_profile.hpp"

namespace plait {

static_assert(SharedPayload::max_parts * sizeof(SharedRows) <= shm::cell_payload_bytes);
static_assert(SharedPayload::max_parts < PeerHeap::max_windows);
static_assert(max_frame_bytes <= PeerHeap::max_range_bytes);

ShmLink::ShmLink(ShmTransport& home, uint32_t neighbour, Handles handles, pid_t pid)
    : Link(Medium::shm),
      home_(home),
      neighbour_(neighbour),
      their_head_(handles[0].get(), 0, shm::Segment::head_bytes(home.neighbour_count())),
      their_inbox_(handles[0].get(),
                   shm::Segment::inbox_offset(home.neighbour_count(), home.position()),
                   sizeof(shm::Inbox)),
      theirs_(*reinterpret_cast<shm::Segment*>(their_head_.data())),
      in_(home.inbox(neighbour)),
      out_(*reinterpret_cast<shm::Inbox*>(their_inbox_.data())),
      sent_count_(theirs_.sent_by(home.position())),
      doorbell_(std::move(handles[2])),
      pid_(pid),
      their_heap_(std::move(handles[1])),
      split_copy_(in_.offer) {
  // Bounce buffers are numbered alike on both sides: first those of the lower rank.
  const bool lower = home.position() < neighbour;
  for (uint32_t i = 0; i < shm::bounce_buffers_per_side; ++i) {
    const uint32_t mine = lower ? i : i + shm::bounce_buffers_per_side;
    bounce_buffers_[mine] = in_.bounce_buffers[i];
    bounce_buffers_[(mine + shm::bounce_buffers_per_side) % bounce_buffers_.size()] =
        out_.bounce_buffers[i];
    owned_[owned_count_++] = mine;
  }
  shared_parts_.reserve(SharedPayload::max_parts);
  pieces_.reserve(SharedPayload::max_parts);
  if (home.reads_peer_memory()) in_.reads_peer_memory.store(read_peer(nullptr, 0, 0) == 0);
}

Ticket ShmLink::send_shared(const FrameHeader& header, const SharedPayload& payload) {
  Cell& cell = tail();
  cell.location = payload.parts().size();
  std::memcpy(cell.long_payload, payload.parts().data(), payload.parts().size_bytes());
  shared_payloads_[sent_ % cells_per_ring] = {payload.data(),
                                              payload.data() != nullptr ? header.bytes : 0};
  return last_shared_frame_ = publish(cell, header, Path::shared_array);
}

bool ShmLink::locate_shared(const Cell& cell) {
  frame_.data = nullptr;
  if (location_ > SharedPayload::max_parts || frame_.header.bytes > max_frame_bytes) return false;
  if (is_disconnected()) {  // its heap is closed
    path_ = Path::revoked;
    return true;
  }
  shared_parts_.resize(location_);
  std::memcpy(shared_parts_.data(), cell.long_payload, location_ * sizeof(SharedRows));
  uint64_t bytes = 0;
  for (const auto& [offset, stride, count, row_bytes] : shared_parts_) {
    int64_t reach = 0;
    if (count == 0 || count > max_frame_bytes ||
        __builtin_mul_overflow(stride, count - 1, &reach) ||
        !their_heap_.contains(offset, row_bytes) ||
        !their_heap_.contains(offset + reach, row_bytes)) {
      return false;
    }
    bytes += uint64_t{count} * row_bytes;
  }
  if (bytes != frame_.header.bytes) return false;
  frame_.is_borrowed = true;
  map_shared_payload();
  return true;
}

void ShmLink::map_shared_payload() {
  frame_.data = nullptr;
  frame_.pieces = {};
  if (path_ != Path::shared_array) return;
  pieces_.clear();
  for (const SharedRows& part : shared_parts_) {
    const std::byte* data = part.count == 1 ? their_heap_.map(part.offset) : nullptr;
    if (data == nullptr) return;
    pieces_.emplace_back(data, part.row_bytes);
  }
  if (pieces_.size() == 1) {
    frame_.data = pieces_.front().data();
  } else {
    frame_.pieces = pieces_;
  }
}

// The sender revokes before it lets go of its buffer, so this order detects a torn read.
bool ShmLink::is_intact() {
  if (!frame_.is_borrowed) return true;
  std::atomic_thread_fence(std::memory_order_acquire);
  if (head().path.load(std::memory_order_relaxed) != Path::shared_array) path_ = Path::revoked;
  return path_ == Path::shared_array;
}

bool ShmLink::load_slowly() {
  if (split_copy_.is_active()) return false;
  if (!fetch(loaded_.reserve(frame_.header.bytes + size_t{1}), cpu_profile().cached_copy))
    return false;
  frame_.data = loaded_.data();
  frame_.is_borrowed = false;
  return true;
}

bool ShmLink::fetch(std::byte* into, CopyMethod method) {
  if (path_ == Path::peer_read) return fetch_from_peer(into);
  return path_ == Path::shared_array && fetch_shared(into, method) && is_intact();
}

bool ShmLink::fetch_shared(std::byte* into, CopyMethod method) {
  if (split_copy_.is_active()) return split_copy_.try_finish();
  if (frame_.data != nullptr && home_.splits_copies() &&
      split_copy_.begin(popped_ + 1, into, {frame_.data, frame_.header.bytes}, method,
                        home_.threads())) {
    return split_copy_.try_finish();
  }
  for (const auto& [first, stride, count, row_bytes] : shared_parts_) {
    for (int64_t row = 0; row < count; ++row, into += row_bytes) {
      const uint64_t offset = first + row * stride;
      if (const std::byte* from = their_heap_.map(offset)) {
        copy_in_threads(home_.threads(), into, from, row_bytes, method);
      } else if (!their_heap_.read(offset, {into, row_bytes})) {
        disconnect("its shared array cannot be read");
        return false;
      }
    }
  }
  return true;
}

bool ShmLink::fetch_from_peer(std::byte* into) {
  const auto is_still_offered = [this] { return head().path.load() == Path::peer_read; };
  if (!is_still_offered()) return false;
  std::atomic<int> error = 0;
  home_.threads().share(frame_.header.bytes, [&](size_t begin, size_t end, size_t /*part*/) {
    if (const int failed = read_peer(into + begin, location_ + begin, end - begin)) error = failed;
  });
  std::atomic_thread_fence(std::memory_order_seq_cst);  // as in `is_intact`
  if (!is_still_offered()) return false;
  if (error != 0 && error != ESRCH) {
    disconnect("its memory cannot be read (" + std::generic_category().message(error) +
               "); set PLAIT_PEER_MEMORY=off");
  }
  return error == 0;
}

// Returns an errno. Reading the token as well rules out a process that inherited the peer's id.
int ShmLink::read_peer(std::byte* into, uint64_t address, size_t bytes) const {
  uint64_t token = 0;
  const std::array local{iovec{&token, sizeof token}, iovec{into, bytes}};
  const std::array remote{iovec{reinterpret_cast<void*>(theirs_.token_address), sizeof token},
                          iovec{reinterpret_cast<void*>(address), bytes}};
  const ssize_t count = process_vm_readv(pid_, local.data(), 2, remote.data(), 2, 0);
  if (count < 0) return errno;
  if (token != theirs_.token) return ESRCH;
  return static_cast<size_t>(count) == sizeof token + bytes ? 0 : EFAULT;
}

bool ShmLink::help_slowly() {
  const uint32_t frame = offered_frame(out_.offer);
  if (frame == 0) return false;
  reclaim();
  const uint32_t index = (frame - 1) % cells_per_ring;
  const bool is_outstanding = static_cast<uint32_t>(sent_) - frame < sent_ - reclaimed_;
  if (!is_outstanding ||
      out_.cells[index].path.load(std::memory_order_relaxed) != Path::shared_array ||
      !help_copy(out_.offer, frame, shared_payloads_[index], their_heap_, home_.threads())) {
    return false;
  }
  wake_later();
  return true;
}

void ShmLink::revoke(uint64_t communicator, FrameKind kind) {
  const auto is_meant = [&](const FrameHeader& header) {
    return header.communicator == communicator && header.kind == kind;
  };
  for (uint64_t number = reclaimed_; number < sent_; ++number) {
    Cell& cell = out_.cells[number % cells_per_ring];
    const Path path = cell.path.load();
    if (is_meant(cell.header) && (path == Path::peer_read || path == Path::shared_array)) {
      shared_payloads_[number % cells_per_ring] = {};
      cell.path.store(Path::revoked);
    }
  }
  if (split_copy_.is_active() && is_meant(frame_.header)) {
    split_copy_.abandon();
    path_ = Path::revoked;
  }
}

void ShmLink::on_peer_gone() {
  disconnect();
  for (uint64_t& block : pool_blocks_) release(block);
  last_shared_frame_ = 0;
  if (frame_.is_borrowed) {
    split_copy_.abandon();
    path_ = Path::revoked;
    map_shared_payload();
  }
  their_heap_.close();
}

}  // namespace plait
