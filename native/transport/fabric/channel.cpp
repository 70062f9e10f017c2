#include "transport/fabric/channel.hpp"

#include <algorithm>
#include <cerrno>

namespace plait::fabric {
namespace {

// A provider hands a few short messages to the NIC at once. Should it not, the peer's query makes
// this rank drive it. So no thread has to be woken to see them complete.
constexpr size_t short_message_bytes = size_t{8} << 10;
constexpr size_t few_messages = 16;

}  // namespace

MessageChannel::MessageChannel(Resources& resources, FabricLink& link, uint32_t number,
                               uint32_t nic, Stream stream)
    : resources_(resources), link_(link), nic_(nic), stream_(std::move(stream)) {
  fill_random(std::as_writable_bytes(std::span(&own_token_, 1)));
  const Greeting own{own_token_, number, resources.messages(nic).name()};
  stream_.write(std::as_bytes(std::span(&own, 1)));
}

bool MessageChannel::read_greeting() {
  const auto bytes = std::as_writable_bytes(std::span(&greeting_, 1));
  stream_.flush();
  greeting_bytes_ += stream_.read(bytes.subspan(greeting_bytes_));
  if (greeting_bytes_ == bytes.size()) {
    peer_ = resources_.messages(nic_).insert(greeting_.name);
  } else if (stream_.at_end()) {
    fail("its connection ended before it had named its endpoint");
  }
  return !is_greeting();
}

Buffer& MessageChannel::compose(MessageKind kind, size_t body_bytes, const FrameHeader& frame) {
  Buffer& message = resources_.pool().take(sizeof(MessageHeader) + body_bytes);
  message.header() = {.kind = kind, .frame = frame};
  message.sender = &link_;
  return message;
}

void MessageChannel::send(Buffer& message) {
  if (is_stopped_) {
    resources_.pool().give_back(message);
    return;
  }
  queued_.push_back(&message);
  message.header().sequence = next_to_send_++;
  if (queued_.size() == 1) flush();
}

bool MessageChannel::flush() {
  bool moved = is_greeting() && read_greeting();
  while (peer_ && !queued_.empty()) {
    Buffer& message = *queued_.front();
    message.header().token = greeting_.token;
    message.header().link = static_cast<uint32_t>(greeting_.link);
    in_flight_.reserve(std::bit_ceil(in_flight_.size() + 1));  // nothing may throw once it is sent
    const ssize_t result = resources_.send(nic_, message, *peer_);
    if (result == -EAGAIN) {
      if (!refused_since_) refused_since_ = Clock::now();
      break;
    }
    moved = true;
    refused_since_.reset();
    if (result != 0) {
      fail(error_text(result));
      break;
    }
    in_flight_.push_back(&message);
    queued_.pop_front();
  }
  return moved;
}

void MessageChannel::on_sent(Buffer& message, ssize_t result) {
  std::erase(in_flight_, &message);
  resources_.pool().give_back(message);
  if (result < 0) fail(error_text(result));
}

bool MessageChannel::has_unsent(Ticket up_to) const {
  const auto counts = [up_to](const Buffer* message) { return message->ticket <= up_to; };
  return std::ranges::any_of(queued_, counts) ||
         std::ranges::any_of(in_flight_, [&](const Buffer* message) {
           return counts(message) &&
                  (message->bytes > short_message_bytes || in_flight_.size() > few_messages);
         });
}

void MessageChannel::fail(std::string error) {
  if (error_.empty()) error_ = std::move(error);
  stop_sending();
}

void MessageChannel::stop_sending() {
  is_stopped_ = true;
  refused_since_.reset();
  for (Buffer* message : queued_) resources_.pool().give_back(*message);
  queued_.clear();
}

bool MessageChannel::accept(Buffer& message) {
  const MessageHeader& header = message.header();
  if (header.token != own_token_ || precedes(header.sequence, next_to_receive_)) return false;
  arrived_.push_back(&message);
  return true;
}

Buffer* MessageChannel::receive() {
  const auto found = std::ranges::find_if(arrived_, [this](const Buffer* message) {
    return message->header().sequence == next_to_receive_;
  });
  if (found == arrived_.end()) return nullptr;
  Buffer* message = *found;
  arrived_.erase(found);
  ++next_to_receive_;
  return message;
}

}  // namespace plait::fabric
