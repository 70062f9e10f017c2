#include "transport/shm/split_copy.hpp"

#include <sched.h>

#include <algorithm>
#include <bit>

#include "memory/shared_heap.hpp"

namespace plait {
namespace {

constexpr size_t least_split_bytes = size_t{24} << 10;
constexpr size_t least_claim_bytes = size_t{8} << 10;

struct Pages {
  uint32_t frame;
  uint16_t begin;
  uint16_t end;

  static Pages from(uint64_t word) { return std::bit_cast<Pages>(word); }
  [[nodiscard]] uint64_t word() const { return std::bit_cast<uint64_t>(*this); }
  [[nodiscard]] bool empty() const { return begin >= end; }
  // Claims shrink towards the end, so that the two sides finish together.
  [[nodiscard]] uint16_t next_claim() const {
    const size_t left = end - begin;
    return std::min(left, std::max({left / 3, least_claim_bytes / page_bytes(), size_t{1}}));
  }
};

}  // namespace

void copy_in_threads(ThreadPool& threads, std::byte* into, const std::byte* from, size_t bytes,
                     CopyMethod method) {
  static const Kernels& kernels = *supported_kernels().front();
  threads.share(bytes, [&](size_t begin, size_t end, size_t /*part*/) {
    kernels.copy(into + begin, nullptr, from + begin, end - begin, method);
  });
}

bool SplitCopy::begin(uint32_t frame, std::byte* into, std::span<const std::byte> payload,
                      CopyMethod method, ThreadPool& threads) {
  const size_t page = page_bytes();
  const size_t skipped = -reinterpret_cast<uintptr_t>(into) % page;
  if (frame == 0 || payload.size() < std::max(least_split_bytes, skipped + page)) return false;
  const auto destination = SharedHeap::instance().offset_of(into, payload.size());
  if (!destination) return false;

  const auto count = static_cast<uint16_t>((payload.size() - skipped) / page);
  const auto copy = [&](size_t begin, size_t end) {
    if (begin < end)
      copy_in_threads(threads, into + begin, payload.data() + begin, end - begin, method);
  };
  Pages left{frame, 0, count};
  left.begin = left.next_claim();
  offer_.destination.store(*destination + skipped, std::memory_order_relaxed);
  offer_.skipped.store(skipped, std::memory_order_relaxed);
  offer_.method.store(static_cast<uint32_t>(method), std::memory_order_relaxed);
  offer_.unclaimed.store(left.word(), std::memory_order_release);
  copy(0, skipped + left.begin * page);
  copy(skipped + count * page, payload.size());

  // Only the end is read back, and that within bounds, since the sender can write this word too.
  for (uint64_t word = offer_.unclaimed.load(); true;) {
    left.end = std::clamp(Pages::from(word).end, left.begin, count);
    if (left.empty()) break;
    const Pages rest{frame, static_cast<uint16_t>(left.begin + left.next_claim()), left.end};
    if (!offer_.unclaimed.compare_exchange_strong(word, rest.word())) continue;
    copy(skipped + left.begin * page, skipped + rest.begin * page);
    left = rest;
    word = offer_.unclaimed.load();
  }
  if (left.end < count) {
    senders_part_ = {into + skipped + left.end * page, (count - left.end) * page};
    awaited_ = Pages{frame, left.end, 0}.word();
  }
  return true;
}

bool SplitCopy::try_finish() {
  if (is_active() && offer_.written_from.load(std::memory_order_acquire) == awaited_)
    senders_part_ = {};
  return !is_active();
}

void SplitCopy::abandon() noexcept {
  if (!is_active()) return;
  const Time deadline = Clock::now() + std::chrono::milliseconds(20);
  while (!try_finish() && Clock::now() < deadline) sched_yield();
  if (is_active()) SharedHeap::instance().fence_off(senders_part_.data(), senders_part_.size());
  senders_part_ = {};
}

uint32_t offered_frame(const shm::CopyOffer& offer) {
  const Pages pages = Pages::from(offer.unclaimed.load(std::memory_order_relaxed));
  return pages.empty() ? 0 : pages.frame;
}

bool help_copy(shm::CopyOffer& offer, uint32_t frame, std::span<const std::byte> payload,
               PeerHeap& heap, ThreadPool& threads) {
  uint64_t word = offer.unclaimed.load(std::memory_order_acquire);
  const Pages pages = Pages::from(word);
  if (pages.frame != frame || pages.empty()) return false;
  const size_t page = page_bytes();
  const Pages rest{frame, pages.begin, static_cast<uint16_t>(pages.end - pages.next_claim())};
  const size_t bytes = (pages.end - rest.end) * page;
  const size_t start = offer.skipped.load(std::memory_order_relaxed) + rest.end * page;
  const uint64_t destination = offer.destination.load(std::memory_order_relaxed) + rest.end * page;
  const auto method = static_cast<CopyMethod>(offer.method.load(std::memory_order_relaxed));
  if (start + bytes > payload.size() || !heap.contains(destination, bytes)) return false;
  std::byte* into = heap.map(destination);
  // If the word is unchanged, so is the rest of the offer.
  if (into == nullptr || !offer.unclaimed.compare_exchange_strong(word, rest.word())) return false;
  copy_in_threads(threads, into, payload.data() + start, bytes, method);
  offer.written_from.store(Pages{frame, rest.end, 0}.word(), std::memory_order_release);
  return true;
}

}  // namespace plait
