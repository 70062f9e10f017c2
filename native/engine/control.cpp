// What a rank answers and announces on the control path. supervisor.cpp has what a waiter asks.
#include <algorithm>

#include "engine/supervisor.hpp"

namespace plait {
namespace {

Note obituary(const Context& context, const Failure& failure) {
  return {.fields = {.context = context.id,
                     .type = Note::Type::broken,
                     .timed_out = failure.type == Failure::Type::timeout ? uint8_t{1} : uint8_t{0}},
          .ranks = failure.ranks,
          .text = failure.message};
}

}  // namespace

void Supervisor::post(const Peer& peer, const Note& note) {
  const bool is_self = peer.link != nullptr && peer.link->transport == Transport::self;
  if (!peer.gone && !is_self) hub_.switchboard->post(peer.number, note.encode());
}

void Supervisor::tell_group(const Context& context, const Note& note) {
  for (const Peer* peer : context.members) post(*peer, note);
}

// Room may be held by frames for any peer, since links share the memory that they stage in.
void Supervisor::ask_for_room(const Note& query) {
  Note request = query;
  request.fields.wants_room = 1;
  for (const Peer& peer : hub_.peers) {
    if (peer.link != nullptr && (peer.link->holds_room() || !peer.link->safe_to_close())) {
      post(peer, request);
    }
  }
}

void Supervisor::on_note(Peer& peer, const Note& note) {
  const Note::Fields& fields = note.fields;
  Context* context = hub_.context(fields.context);
  switch (fields.type) {
    case Note::Type::query: on_query(peer, fields); break;
    case Note::Type::status:
      for (const auto& pending : roll_calls_) {
        const auto roll_call = pending.lock();
        if (roll_call && roll_call->number == fields.roll_call) {
          roll_call->answers[&peer] = {fields.sequence, fields.in_collective != 0, note.text};
        }
      }
      break;
    case Note::Type::statement:
      if (context != nullptr ? !precedes(fields.sequence, context->current())
                             : !hub_.is_closed(fields.context)) {
        statements_[{fields.context, fields.sequence}][&peer] = note.text;
      }
      break;
    case Note::Type::leaving:
    case Note::Type::failing: peer.left = fields.type == Note::Type::leaving; break;
    case Note::Type::broken: {
      const Failure failure{fields.timed_out != 0 ? Failure::Type::timeout : Failure::Type::peer,
                            note.text, note.ranks};
      if (context != nullptr) {
        break_group(*context, failure, false);
      } else if (!hub_.is_closed(fields.context)) {
        broken_unopened_.try_emplace(fields.context, failure);
      }
    }
  }
}

void Supervisor::on_query(Peer& peer, const Note::Fields& query) {
  Context* context = hub_.context(query.context);
  Task* task = context != nullptr ? context->first : nullptr;
  const bool same_call =
      query.in_collective != 0 && task != nullptr && task->sequence == query.sequence;
  if (same_call && task->call.signature() != query.signature) task->disputed = true;
  // A sender that is merely ahead in the same call is meant to wait.
  if (query.wants_room != 0 && !(same_call && precedes(context->cursor.slice, query.slice))) {
    hub_.drain(peer, true);
  }

  const std::optional<uint32_t> issued =
      context != nullptr ? context->issued : hub_.issued_by_closed(query.context);
  if (context != nullptr && context->broken) {
    post(peer, obituary(*context, *context->broken));
  } else if (issued && (context == nullptr || context->closing) && query.wants_room == 0) {
    messages_.announce_closed(peer, query.context, *issued);
  }
  if (query.roll_call != 0) {
    std::string text = "it has made no call yet";
    if (last_call_.dtype != nullptr) {
      text = "its last call was " + describe(last_call_) +
             (last_context_ != query.context ? " on another group" : "");
    }
    post(peer, {.fields = {.context = query.context,
                           .sequence = issued.value_or(0),
                           .roll_call = query.roll_call,
                           .type = Note::Type::status,
                           .in_collective = task != nullptr ? uint8_t{1} : uint8_t{0}},
                .text = text});
  }
}

void Supervisor::refuse(Context& context, const std::string& reason) {
  const uint32_t sequence = context.issued++;
  statements_.erase({context.id, sequence});
  hub_.drop_stale_frames();
  tell_group(
      context,
      {.fields = {.context = context.id, .sequence = sequence, .type = Note::Type::statement},
       .text = reason});
}

void Supervisor::break_group(Context& context, const Failure& failure, bool tell) {
  if (context.broken) return;
  context.broken = failure;
  if (tell) tell_group(context, obituary(context, failure));
  while (context.first != nullptr) executor_.fail_first(context, failure);
  messages_.abandon(context, failure);
  hub_.drop_stale_frames();
}

void Supervisor::cancel(Operation& operation, const Failure& failure) {
  if (operation.call.kind >= Kind::send) {
    auto& transfer = static_cast<Transfer&>(operation);
    if (transfer.stage == Transfer::Stage::unannounced) {
      messages_.fail(transfer, failure);
      return;
    }
  }
  break_group(*operation.context, failure, true);
}

void Supervisor::adopt(Context& context) {
  if (const auto news = broken_unopened_.extract(context.id)) {
    break_group(context, news.mapped(), false);
  }
}

void Supervisor::forget(const Context& context) {
  std::erase_if(statements_, [&](const auto& entry) { return entry.first.first == context.id; });
  for (Peer* peer : context.members) peer->closed.erase(context.id);
}

}  // namespace plait
