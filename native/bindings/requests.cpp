#include "bindings/requests.hpp"

#include <algorithm>

namespace plait {

OwnedCall::Collective::Collective(Communicator& communicator, CollectiveRequest given)
    : request(std::move(given)), detail(request.detail), operation(communicator, request) {
  request.detail = detail;
  if (request.buffers.uneven != nullptr)
    request.buffers.uneven = &(uneven = *request.buffers.uneven);
}

OwnedCall::OwnedCall(Communicator& communicator, CollectiveRequest request, nb::object kept)
    : call_(std::in_place_type<Collective>, communicator, std::move(request)),
      operation_(collective()),
      kept_(std::move(kept)) {}

OwnedCall::OwnedCall(Communicator& communicator, MessageRequest request, nb::object kept)
    : call_(std::in_place_type<Message>, communicator, std::move(request)),
      operation_(message()),
      kept_(std::move(kept)) {}

CollectiveOp* OwnedCall::collective() {
  Collective* found = std::get_if<Collective>(&call_);
  return found != nullptr ? &found->operation : nullptr;
}

MessageOp* OwnedCall::message() {
  Message* found = std::get_if<Message>(&call_);
  return found != nullptr ? &found->operation : nullptr;
}

bool OwnedCall::pin_storages() {
  if (kept_.is_valid()) pin(kept_);
  return !pins_.empty();
}

void OwnedCall::pin(nb::handle object) {  // NOLINT(misc-no-recursion): two levels at most
  if (PyTuple_CheckExact(object.ptr())) {
    for (const nb::handle item : object) pin(item);
    return;
  }
  if (PyArray_Check(object.ptr()))
    object = PyArray_BASE(reinterpret_cast<PyArrayObject*>(object.ptr()));
  if (StoragePin::applies_to(object)) pins_.emplace_back(object);
}

void RequestLog::add(OwnedCall& call, bool has_pins) {
  const Operation& operation = call.operation();
  if (operation.is_done() && operation.failure() == nullptr) {
    call.unpin_storages();
    return;
  }
  is_dropped_[&call] = false;
  if (has_pins) pinning_.push_back(&call);
}

void RequestLog::drop(OwnedCall& call) {
  if (const auto found = is_dropped_.find(&call); found != is_dropped_.end()) found->second = true;
}

void RequestLog::unpin(OwnedCall& call) {
  std::erase(pinning_, &call);
  call.unpin_storages();
}

void RequestLog::unpin_all_finished() {
  for (size_t i = pinning_.size(); i-- > 0;) {
    if (i < pinning_.size() && pinning_[i]->operation().is_done()) unpin(*pinning_[i]);
  }
}

void RequestLog::settle(OwnedCall& call) {
  forget(call);
  unpin(call);
}

void RequestLog::settle_unwaited(OwnedCall& call) {
  forget_unwaited(call);
  unpin(call);
}

void RequestLog::forget(OwnedCall& call) {
  if (is_dropped_.erase(&call) > 0 && call.operation().failure() != nullptr) ++failures_settled_;
}

void RequestLog::forget_unwaited(OwnedCall& call) {
  const Operation& operation = call.operation();
  if (operation.failure() != nullptr && is_dropped_.contains(&call)) {
    const Failure& failure = *operation.failure();
    const bool is_unmatched = operation.call().kind >= Kind::recv && failure.cause == Cause::closed;
    unreported_.emplace(operation.id(), Unreported{failure, is_unmatched});
  }
  forget(call);
}

bool RequestLog::is_news(const Failure& failure) const {
  const bool is_own_close =
      failure.cause == Cause::closed_here || (failure.cause == Cause::closed_during_call &&
                                              failure.ranks == std::vector{communicator_.rank()});
  const auto is_blamed = [this](uint32_t rank) { return blamed_.contains(rank); };
  return !is_own_close && (failure.ranks.empty() || !std::ranges::all_of(failure.ranks, is_blamed));
}

std::optional<Failure> RequestLog::take_failure(Occasion occasion) {
  for (auto next = is_dropped_.begin(); next != is_dropped_.end();) {
    const auto [call, is_dropped] = *next++;
    if (call->operation().is_done() && (is_dropped || occasion == Occasion::exit))
      forget_unwaited(*call);
  }
  unpin_finished();
  while (!unreported_.empty()) {
    auto [failure, is_unmatched] = std::move(unreported_.extract(unreported_.begin()).mapped());
    if (!is_news(failure) || (is_unmatched && occasion != Occasion::call)) continue;
    failure.message += "\n(from an earlier asynchronous call, which nobody waited for)";
    return std::move(failure);
  }
  return std::nullopt;
}

}  // namespace plait
