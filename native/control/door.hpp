// Where processes that are not ranks reach this one: `plait status`, and newcomers.
//
// It has listeners and a thread of its own. So it answers whatever the application is doing, and it
// outlives an endpoint when a group grows. src/plait/runtime/outsider.py is the other end.
#pragma once

#include <deque>
#include <list>
#include <map>
#include <vector>

#include "system/mutex.hpp"
#include "system/sockets.hpp"
#include "transport/stream.hpp"

namespace plait {

class Door {
 public:
  // A job that this process is a rank of.
  struct Job {
    // It lets an outsider ask the job's ranks for their reports, and nothing else.
    std::string key_name;
    Key key;
    std::string directory;  // what an outsider needs for that
    std::function<std::string()> report;
  };

  // With `admits_own_user`, a caller on the Unix socket needs no key.
  Door(uint64_t id, Listeners listeners, bool admits_own_user);
  ~Door();
  [[nodiscard]] bool is_inherited_by_fork() const { return generation_ != fork_generation; }
  [[nodiscard]] uint16_t port() const { return port_; }

  // Whoever has it may ask, and may join.
  void add_key(const std::string& name, const Key& key) PLAIT_EXCLUDES(mutex_);
  void add_job(Job job) PLAIT_EXCLUDES(mutex_);
  // Its `report` is not called after this.
  void remove_job(const std::string& key_name) PLAIT_EXCLUDES(mutex_);
  // The one that has waited longest, if any comes in time.
  std::optional<Stream> take_newcomer(Time deadline) PLAIT_EXCLUDES(mutex_);
  // Lets go of the thread and the descriptors.
  void close() PLAIT_EXCLUDES(mutex_);

 private:
  enum class Wish : uint8_t { directory, report, join };
  enum class Answer : uint8_t { granted, wrong_key, wrong_process, busy };

  // Like the answer, it is a message after its length.
  struct Request {
    uint32_t length;
    uint16_t version;
    Wish wish;
    uint8_t shows_key;
    uint64_t door;
    Key key;  // only on the Unix socket
  };

  struct Caller {
    Stream stream;
    bool is_local;
    Time leaves_at;
    Request request{};
    size_t bytes_read = 0;
  };

  void run() PLAIT_EXCLUDES(mutex_);
  void poll_once() PLAIT_EXCLUDES(mutex_);
  void accept_all(const Fd& listener, bool is_local);
  // These return whether the caller is still to be served.
  bool hear(Caller& caller) PLAIT_EXCLUDES(mutex_);
  bool serve(Caller& caller) PLAIT_REQUIRES(mutex_);
  std::optional<Key> find_key(std::string_view name) PLAIT_EXCLUDES(mutex_);
  static bool answer(Caller& caller, Answer answer, std::string_view text = {});

  const uint32_t generation_ = fork_generation;
  const uint64_t id_;
  const uint16_t port_;
  const bool admits_own_user_;

  // The thread's own.
  Listeners listeners_;
  Doorbell doorbell_;
  std::list<Caller> callers_;  // the oldest first
  Time accept_at_;

  Mutex mutex_;
  std::map<std::string, Key, std::less<>> keys_ PLAIT_GUARDED_BY(mutex_);
  std::vector<Job> jobs_ PLAIT_GUARDED_BY(mutex_);  // the newest last
  std::deque<Stream> newcomers_ PLAIT_GUARDED_BY(mutex_);
  bool is_closed_ PLAIT_GUARDED_BY(mutex_) = false;
  ConditionVariable newcomer_came_;

  std::thread thread_;
};

}  // namespace plait
