// One step on one slice: take the sources, combine them, store the result and send it.
#pragma once

#include "engine/collective/step_context.hpp"
#include "memory/shared_payload.hpp"

namespace plait {

class StepRunner {
 public:
  StepRunner(PeerTable& peers, FrameDemux& demux, LocalOps& local_ops)
      : peers_(peers), demux_(demux), local_ops_(local_ops) {}

  // Never blocks. If the step has to wait, the lane says for what.
  StepResult run(StepContext& context, const Step& step, LaneState& lane);

 private:
  // One try at one step.
  struct Attempt {
    StepContext& context;
    const Step& step;
    Slice slice;
    LaneState& lane;
    size_t bytes;  // of its message

    [[nodiscard]] Peer& peer(Channel channel) const {
      return context.communicator.peer(channel.rank);
    }
    [[nodiscard]] bool is_multicast(Channel channel) const {
      return channel.number == context.program->multicast_channel;
    }
  };

  struct Payload {
    const std::byte* data;
    bool is_stable;  // it lies in the call's buffers, and is proved to stay until it is received
    bool is_shared;  // `shared_payload_` describes it
  };

  StepResult find_frames(const Attempt& attempt);
  static bool has_a_piece_a_chunk(const Attempt& attempt, const Frame& frame);
  bool describe_shared(Slice slice, const std::vector<Chunk>& chunks);
  bool load_frames(const Attempt& attempt);
  bool are_frames_intact(const Attempt& attempt);
  void consume_frames(const Attempt& attempt);
  bool forward(const Attempt& attempt);
  std::byte* stage(const Attempt& attempt, Link& link);
  void send(const Attempt& attempt, FrameHeader header, Payload payload, bool multicasts);
  void evaluate(const Attempt& attempt, std::byte* message, bool message_is_non_temporal = false);
  void evaluate_with_gauge(const Attempt& attempt, std::byte* message, StoreGauge& gauge);

  PeerTable& peers_;
  FrameDemux& demux_;
  LocalOps& local_ops_;

  // Good for one attempt.
  std::vector<const Frame*> frames_;  // by source; null for a local one
  Workspace message_;
  SharedPayload shared_payload_;
};

}  // namespace plait
