#include "control/door.hpp"

#include <poll.h>
#include <unistd.h>

#include <algorithm>
#include <cerrno>

namespace plait {
namespace {

using namespace std::chrono_literals;

constexpr uint16_t door_version = 1;
constexpr size_t max_callers = 32;
constexpr size_t max_newcomers = 1024;
constexpr Duration longest_visit = 10s;
constexpr Duration door_pause = 100ms;
// The kernel gives this number to all users that a namespace does not know.
constexpr uid_t unknown_user = 65534;

bool has_hung_up(const Stream& stream) {
  pollfd state{stream.socket().get(), POLLRDHUP, 0};
  return poll(&state, 1, 0) > 0;
}

}  // namespace

Door::Door(uint64_t id, Listeners listeners, bool admits_own_user)
    : id_(id),
      port_(port_of(listeners.tcp)),
      admits_own_user_(admits_own_user),
      listeners_(std::move(listeners)),
      thread_(start_thread("plait-door", [this] { run(); })) {}

Door::~Door() { close(); }

void Door::close() {
  {
    const MutexLock lock(mutex_);
    if (std::exchange(is_closed_, true)) return;
    jobs_.clear();
    newcomer_came_.notify_all();
  }
  doorbell_.ring();
  thread_.join();
  callers_.clear();
  listeners_ = {};
  doorbell_ = Doorbell(Fd{});
  const MutexLock lock(mutex_);
  newcomers_.clear();
}

void Door::add_key(const std::string& name, const Key& key) {
  const MutexLock lock(mutex_);
  keys_[name] = key;
}

void Door::add_job(Job job) {
  const MutexLock lock(mutex_);
  jobs_.push_back(std::move(job));
}

void Door::remove_job(const std::string& key_name) {
  const MutexLock lock(mutex_);
  std::erase_if(jobs_, [&](const Job& job) { return job.key_name == key_name; });
}

std::optional<Stream> Door::take_newcomer(Time deadline) {
  const MutexLock lock(mutex_);
  while (newcomers_.empty() && !is_closed_ && Clock::now() < deadline) {
    newcomer_came_.wait_until(mutex_, deadline);
  }
  if (newcomers_.empty()) return std::nullopt;
  Stream oldest = std::move(newcomers_.front());
  newcomers_.pop_front();
  return oldest;
}

void Door::run() {
  while (true) {
    if (const MutexLock lock(mutex_); is_closed_) return;
    try {
      poll_once();
    } catch (const std::exception&) {  // no memory, or no OpenSSL: that is no harm to the job
      callers_.clear();
      accept_at_ = Clock::now() + door_pause;
    }
  }
}

void Door::poll_once() {
  const bool is_paused = Clock::now() < accept_at_;
  std::vector<pollfd> polled{{doorbell_.fd(), POLLIN, 0},
                             {is_paused ? -1 : listeners_.local.get(), POLLIN, 0},
                             {is_paused ? -1 : listeners_.tcp.get(), POLLIN, 0}};
  const size_t first_caller = polled.size();
  for (const Caller& caller : callers_) {
    const short events = caller.stream.unsent() > 0 ? POLLOUT : POLLIN;
    polled.push_back({caller.stream.socket().get(), events, 0});
  }
  const auto pause = std::chrono::duration_cast<std::chrono::milliseconds>(door_pause);
  poll(polled.data(), polled.size(),
       is_paused || !callers_.empty() ? static_cast<int>(pause.count()) : -1);

  const Time now = Clock::now();
  auto caller = callers_.begin();
  for (size_t i = first_caller; i < polled.size(); ++i) {
    const bool stays = (polled[i].revents == 0 || hear(*caller)) && now < caller->leaves_at;
    caller = stays ? std::next(caller) : callers_.erase(caller);
  }
  if (polled[1].revents != 0) accept_all(listeners_.local, true);
  if (polled[2].revents != 0) accept_all(listeners_.tcp, false);
}

void Door::accept_all(const Fd& listener, bool is_local) {
  // Bounded, so that those accepted are read before they can be crowded out.
  for (size_t accepted = 0; accepted < max_callers / 4; ++accepted) {
    Fd socket = accept_from(listener);
    if (!socket) {
      if (errno != EAGAIN && errno != ECONNABORTED) accept_at_ = Clock::now() + door_pause;
      return;
    }
    if (is_local && !peer_is_same_user(socket)) continue;
    if (callers_.size() == max_callers) callers_.pop_front();  // an outsider dials again
    callers_.push_back({Stream(std::move(socket)), is_local, Clock::now() + longest_visit});
  }
}

std::optional<Key> Door::find_key(std::string_view name) {
  const MutexLock lock(mutex_);
  if (const auto key = keys_.find(name); key != keys_.end()) return key->second;
  const auto job = std::ranges::find(jobs_, name, &Job::key_name);
  return job != jobs_.end() ? std::optional(job->key) : std::nullopt;
}

bool Door::hear(Caller& caller) {
  Stream& stream = caller.stream;
  stream.flush();
  const auto request = std::as_writable_bytes(std::span(&caller.request, 1));
  if (caller.bytes_read == request.size()) return stream.unsent() > 0 && stream.is_writable();
  if (!caller.is_local && stream.tls() == nullptr) {
    stream.start_tls(
        std::make_unique<TlsSession>([this](std::string_view name) { return find_key(name); }));
  }
  caller.bytes_read += stream.read(request.subspan(caller.bytes_read));
  if (caller.bytes_read < request.size()) return !stream.at_end();
  const MutexLock lock(mutex_);
  return serve(caller);
}

bool Door::serve(Caller& caller) {
  const Request& request = caller.request;
  if (request.length != sizeof request - sizeof request.length || request.version != door_version ||
      request.door != id_ || request.wish > Wish::join) {
    return answer(caller, Answer::wrong_process);
  }
  const auto is_proved = [&](const std::string& name, const Key& key) {
    return caller.is_local ? request.shows_key != 0 && request.key == key
                           : caller.stream.tls()->key_name() == name;
  };
  if (request.wish == Wish::report) {
    const auto job = std::ranges::find_if(
        jobs_, [&](const Job& each) { return is_proved(each.key_name, each.key); });
    return job != jobs_.end() ? answer(caller, Answer::granted, job->report())
                              : answer(caller, Answer::wrong_key);
  }
  const bool is_vouched_for =
      admits_own_user_ && caller.is_local && request.shows_key == 0 && geteuid() != unknown_user;
  if (!is_vouched_for && std::ranges::none_of(keys_, [&](const auto& each) {
        return is_proved(each.first, each.second);
      })) {
    return answer(caller, Answer::wrong_key);
  }
  if (request.wish == Wish::directory) {
    return jobs_.empty() ? answer(caller, Answer::busy)
                         : answer(caller, Answer::granted, jobs_.back().directory);
  }
  std::erase_if(newcomers_, has_hung_up);
  if (newcomers_.size() == max_newcomers) return answer(caller, Answer::busy);
  // A new socket takes so short an answer at once.
  if (!answer(caller, Answer::granted)) newcomers_.push_back(std::move(caller.stream));
  newcomer_came_.notify_all();
  return false;
}

bool Door::answer(Caller& caller, Answer answer, std::string_view text) {
  auto length = static_cast<uint32_t>(sizeof answer + text.size());
  caller.stream.write(std::array{iovec{&length, sizeof length}, iovec{&answer, sizeof answer},
                                 iovec{const_cast<char*>(text.data()), text.size()}});
  return caller.stream.unsent() > 0;
}

}  // namespace plait
