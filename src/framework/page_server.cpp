// The sender's half of page_sharing.hpp: a thread that hands out the descriptors of shared pages.
#include <poll.h>
#include <pthread.h>
#include <sys/random.h>

#include <cerrno>
#include <chrono>
#include <csignal>
#include <map>
#include <mutex>
#include <optional>
#include <system_error>
#include <thread>
#include <utility>
#include <vector>

#include <holdfast/driver/device.hpp>
#include <holdfast/interop/file_descriptor.hpp>

#include "page_protocol.hpp"
#include "page_sharing.hpp"

namespace holdfast::framework {
namespace {

constexpr const char* starting_server = "holdfast: starting to share pages";

page_protocol::token random_token() {
  page_protocol::token made{};
  detail::until_uninterrupted(starting_server, [&] { return getrandom(&made, sizeof made, 0); });
  return made;
}

/// Takes the same time wherever the two differ.
bool is_same_secret(const page_protocol::token& a, const page_protocol::token& b) {
  return ((a[0] ^ b[0]) | (a[1] ^ b[1])) == 0;
}

struct exported_page {
  page_protocol::reply reply;
  file_descriptor descriptor;
};

/// Empty unless a page begins at `begin` and lies within `shared`.
exported_page export_page(int ordinal, placement::range shared, placement::address begin) {
  if (begin < shared.begin || begin >= shared.end()) return {};
  const driver::table& cuda = driver::api();
  const driver::device device(ordinal);
  const auto active = device.activate();
  CUdeviceptr found = 0;
  std::size_t size = 0;
  if (cuda.allocation_range.raw(&found, &size, begin) != CUDA_SUCCESS || found != begin ||
      size > shared.end() - begin) {
    return {};
  }
  CUmemGenericAllocationHandle handle{};
  cuda.page_retain(&handle, reinterpret_cast<void*>(begin));
  int number = -1;
  const CUresult code =
      cuda.page_export.raw(&number, handle, CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR, 0);
  cuda.page_release.or_report(handle);
  if (code != CUDA_SUCCESS) driver::fail(cuda.page_export.name, code);
  return {{.size = size}, file_descriptor(number)};
}

class page_server {
 public:
  /// Starts at the first call, and is never destroyed, because its thread runs until the end.
  static page_server& instance() {
    static page_server* const server = [] {
      auto* const started = new page_server();
      // A child that kept the socket open would make a dead sender look like a slow one.
      pthread_atfork(nullptr, nullptr, [] { inherited_->listener_ = {}; });
      return started;
    }();
    return *server;
  }

  page_protocol::ticket share(int device, placement::range pages) {
    const std::lock_guard lock(mutex_);
    shared_[{pages.begin, pages.size}] = device;
    return {name_, secret_, pages};
  }

 private:
  page_server() : listener_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC | SOCK_NONBLOCK, 0)) {
    const page_protocol::socket_address address(name_);
    if (!listener_ || bind(listener_.get(), address.get(), address.size) != 0 ||
        listen(listener_.get(), SOMAXCONN) != 0) {
      throw std::system_error(errno, std::generic_category(), starting_server);
    }
    start_thread();
    inherited_ = this;
  }

  // The thread inherits a full mask, so that the program's signals go to its own threads.
  void start_thread() {
    sigset_t all;
    sigset_t before;
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &before);
    pthread_t thread{};
    const int failure = pthread_create(&thread, nullptr, run, this);
    pthread_sigmask(SIG_SETMASK, &before, nullptr);
    if (failure != 0) throw std::system_error(failure, std::generic_category(), starting_server);
    pthread_detach(thread);
  }

  static void* run(void* server) {
    pthread_setname_np(pthread_self(), "holdfast-pages");
    std::vector<file_descriptor> clients;
    while (true) {
      try {
        static_cast<page_server*>(server)->serve_ready(clients);
      } catch (const std::exception&) {
        // The process is short of descriptors or memory. Importers wait meanwhile, and time out.
        std::this_thread::sleep_for(std::chrono::milliseconds(10));
      }
    }
  }

  // No socket here ever blocks, so a stalled client delays nobody.
  void serve_ready(std::vector<file_descriptor>& clients) {
    std::vector<pollfd> watched;
    watched.reserve(clients.size() + 1);
    for (const file_descriptor& client : clients) watched.push_back({client.get(), POLLIN, 0});
    watched.push_back({listener_.get(), POLLIN, 0});
    detail::until_uninterrupted("poll", [&] { return poll(watched.data(), watched.size(), -1); });
    for (std::size_t i = 0; i < clients.size(); ++i) {
      if (watched[i].revents != 0 && !answer(clients[i].get())) clients[i] = {};
    }
    std::erase_if(clients, [](const file_descriptor& client) { return !client; });
    if (watched.back().revents == 0) return;
    file_descriptor client(
        accept4(listener_.get(), nullptr, nullptr, SOCK_CLOEXEC | SOCK_NONBLOCK));
    if (!client) throw std::system_error(errno, std::generic_category());
    if (page_protocol::is_same_user(client.get())) clients.push_back(std::move(client));
  }

  /// Returns whether the connection should stay open.
  bool answer(int client) {
    page_protocol::request request{};
    if (recv(client, &request, sizeof request, 0) != sizeof request) return false;
    const auto [reply, descriptor] = page_for(request);
    if (send(client, &reply, sizeof reply, MSG_NOSIGNAL) != sizeof reply || !descriptor) {
      return false;
    }
    try {
      send_descriptor(client, descriptor);
      return true;
    } catch (const std::system_error&) {
      return false;
    }
  }

  exported_page page_for(const page_protocol::request& request) {
    if (!is_same_secret(request.secret, secret_)) return {};
    const std::optional<int> device = device_if_shared(request.pages);
    if (!device) return {};
    try {
      return export_page(*device, request.pages, request.page);
    } catch (const error& failure) {
      return {{.driver_error = failure.code()}, {}};
    }
  }

  std::optional<int> device_if_shared(placement::range pages) {
    const std::lock_guard lock(mutex_);
    const auto found = shared_.find({pages.begin, pages.size});
    return found != shared_.end() ? std::optional(found->second) : std::nullopt;
  }

  static inline page_server* inherited_ = nullptr;

  const page_protocol::token name_ = random_token();
  const page_protocol::token secret_ = random_token();
  file_descriptor listener_;
  std::mutex mutex_;
  std::map<std::pair<placement::address, std::size_t>, int> shared_;
};

}  // namespace

std::string share_pages(int device, placement::range pages) {
  // This throws in a forked child, which has neither the driver nor the server's thread.
  driver::existing_device(device);
  const page_protocol::ticket ticket = page_server::instance().share(device, pages);
  return std::string(page_protocol::magic)
      .append(reinterpret_cast<const char*>(&ticket), sizeof ticket);
}

}  // namespace holdfast::framework
