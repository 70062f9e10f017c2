#include "system/system.hpp"

#include <linux/futex.h>
#include <linux/mempolicy.h>
#include <pthread.h>
#include <sys/eventfd.h>
#include <sys/mman.h>
#include <sys/random.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <cerrno>
#include <csignal>
#include <mutex>
#include <set>
#include <system_error>

namespace plait {

uint32_t fork_generation = 0;

namespace {

struct OpenFds {
  std::recursive_mutex* mutex = new std::recursive_mutex;
  std::set<int> fds;
};

OpenFds& open_fds() {
  static auto* const registry = [] {
    pthread_atfork([] { open_fds().mutex->lock(); }, [] { open_fds().mutex->unlock(); },
                   [] {
                     for (const int fd : open_fds().fds) close(fd);
                     open_fds().fds.clear();
                     open_fds().mutex = new std::recursive_mutex;  // its owner is not in the child
                     ++fork_generation;
                   });
    return new OpenFds;  // never freed: threads may outlive `main`
  }();
  return *registry;
}

}  // namespace

void throw_errno(const char* what) {
  const int error = errno;
  const char* limit = error == EMFILE   ? " (see `ulimit -n`)"
                      : error == ENOMEM ? " (see `ulimit -v`)"
                      : error == EFBIG  ? " (see `ulimit -f`)"
                                        : "";
  throw std::system_error(error, std::generic_category(), std::string(what) + limit);
}

Fd::~Fd() {
  if (fd_ < 0) return;
  const int saved = errno;
  const std::scoped_lock lock(*open_fds().mutex);
  open_fds().fds.erase(fd_);
  close(fd_);
  errno = saved;
}

Fd Fd::open(const std::function<int()>& create) {
  const std::scoped_lock lock(*open_fds().mutex);
  Fd opened;
  opened.fd_ = create();
  if (opened) open_fds().fds.insert(opened.fd_);
  return opened;
}

Fd Fd::require(const char* what, const std::function<int()>& create) {
  Fd opened = open(create);
  if (!opened) throw_errno(what);
  return opened;
}

Doorbell::Doorbell()
    : fd_(Fd::require("eventfd", [] { return eventfd(0, EFD_CLOEXEC | EFD_NONBLOCK); })) {}

void Doorbell::ring() const { eventfd_write(fd(), 1); }

void Doorbell::clear() const {
  eventfd_t rings = 0;
  eventfd_read(fd(), &rings);
}

size_t page_bytes() {
  static const auto bytes = static_cast<size_t>(sysconf(_SC_PAGESIZE));
  return bytes;
}

std::byte* map_shared(int fd, uint64_t offset, size_t bytes) {
  bytes = round_up(bytes, page_bytes());
  const size_t slack = bytes >= huge_page_bytes ? huge_page_bytes : 0;
  void* reserved = mmap(nullptr, bytes + slack, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (reserved == MAP_FAILED) return nullptr;
  const size_t before = slack != 0 ? -reinterpret_cast<uintptr_t>(reserved) % huge_page_bytes : 0;
  std::byte* data = static_cast<std::byte*>(reserved) + before;
  if (mmap(data, bytes, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_FIXED, fd,
           static_cast<off_t>(offset)) == MAP_FAILED) {
    munmap(reserved, bytes + slack);
    return nullptr;
  }
  if (before > 0) munmap(reserved, before);
  if (slack > before) munmap(data + bytes, slack - before);
  return data;
}

void prefer_local_node(std::byte* data, size_t bytes) {
  int policy = 0;
  unsigned node = 0;
  std::array<uint64_t, 16> nodes{};
  if (syscall(SYS_get_mempolicy, &policy, nullptr, 0, nullptr, 0) != 0 || policy != MPOL_DEFAULT ||
      syscall(SYS_getcpu, nullptr, &node, nullptr) != 0 || node >= 64 * nodes.size()) {
    return;
  }
  nodes[node / 64] = uint64_t{1} << node % 64;
  syscall(SYS_mbind, data, bytes, MPOL_PREFERRED, nodes.data(), 64 * nodes.size() + 1, 0);
}

Mapping::Mapping(int fd, uint64_t offset, size_t bytes)
    : data_(map_shared(fd, offset, bytes)), bytes_(bytes) {
  if (data_ == nullptr) throw_errno("mapping shared memory");
  madvise(data_, bytes, MADV_DONTFORK);
}

Mapping::~Mapping() { munmap(data_, bytes_); }

// Aligned by hand: glibc does not reuse a freed block for an aligned request of the same size.
void Workspace::grow(size_t bytes) {
  constexpr size_t line = 64;
  capacity_ = 0;
  memory_ = std::make_unique_for_overwrite<std::byte[]>(bytes + line - 1);
  skipped_ = -reinterpret_cast<uintptr_t>(memory_.get()) % line;
  capacity_ = bytes;
}

std::thread start_thread(const char* name, std::function<void()> body) {
  struct SignalsBlocked {
    sigset_t before{};
    SignalsBlocked() {
      sigset_t all;
      sigfillset(&all);
      pthread_sigmask(SIG_SETMASK, &all, &before);
    }
    ~SignalsBlocked() { pthread_sigmask(SIG_SETMASK, &before, nullptr); }
  } const blocked;
  try {
    return std::thread([name, body = std::move(body)] {
      pthread_setname_np(pthread_self(), name);
      // The C++ runtime allocates a thread's exception state at first use, and ends the process if
      // it cannot. That use must not be the report of a failed allocation.
      [[maybe_unused]] const volatile int in_flight = std::uncaught_exceptions();
      body();
    });
  } catch (const std::system_error& error) {
    throw std::system_error(error.code(), "starting a thread (see `ulimit -u` and `ulimit -v`)");
  }
}

std::string describe_current_exception() {
  try {
    throw;
  } catch (const std::bad_alloc&) {
    return "ran out of memory";
  } catch (const std::system_error& error) {
    return std::string("failed in ") + error.what();
  } catch (const std::exception& error) {
    return std::string("failed: ") + error.what();
  }
}

bool is_writable(void* address) {
  // The kernel ORs zero into the word atomically, or says that it cannot.
  uint32_t nobody_waits = 0;
  const uintptr_t word = reinterpret_cast<uintptr_t>(address) & ~uintptr_t{3};
  return syscall(SYS_futex, &nobody_waits, FUTEX_WAKE_OP_PRIVATE, 0, 0, word,
                 FUTEX_OP(FUTEX_OP_OR, 0, FUTEX_OP_CMP_EQ, 1)) >= 0 ||
         errno != EFAULT;
}

void fill_random(std::span<std::byte> bytes) {
  if (getentropy(bytes.data(), bytes.size()) != 0) throw_errno("getentropy");
}

}  // namespace plait
