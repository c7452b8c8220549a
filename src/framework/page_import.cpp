// The receiver's half of page_sharing.hpp: fetches another process's pages and maps them.
#include <sys/time.h>

#include <cerrno>
#include <cstring>
#include <map>
#include <mutex>
#include <stdexcept>
#include <system_error>
#include <utility>

#include <holdfast/driver/device.hpp>
#include <holdfast/interop/file_descriptor.hpp>

#include "page_protocol.hpp"
#include "page_sharing.hpp"

namespace holdfast::framework {
namespace {

struct fetched_page {
  std::size_t size;
  file_descriptor descriptor;
};

/// A connection to the process that shared the pages.
class page_source {
 public:
  explicit page_source(const page_protocol::ticket& ticket)
      : ticket_(ticket), socket_(socket(AF_UNIX, SOCK_SEQPACKET | SOCK_CLOEXEC, 0)) {
    if (!socket_)
      throw std::system_error(errno, std::generic_category(), "holdfast: importing pages");
    for (const int direction : {SO_SNDTIMEO, SO_RCVTIMEO}) {
      setsockopt(socket_.get(), SOL_SOCKET, direction, &timeout, sizeof timeout);
    }
    const page_protocol::socket_address address(ticket.server);
    detail::until_uninterrupted(
        "holdfast: cannot reach the process that shared this memory. It must still be running, "
        "in the same network namespace",
        [&] { return connect(socket_.get(), address.get(), address.size); });
    if (!page_protocol::is_same_user(socket_.get())) {
      throw std::runtime_error("holdfast: this memory was shared by another user's process");
    }
  }

  fetched_page fetch(std::size_t offset) const {
    constexpr const char* no_answer =
        "holdfast: the process that shared this memory gave no answer";
    const page_protocol::request request{ticket_.secret, ticket_.pages,
                                         ticket_.pages.begin + offset};
    detail::until_uninterrupted(
        no_answer, [&] { return send(socket_.get(), &request, sizeof request, MSG_NOSIGNAL); });
    page_protocol::reply reply;
    const ssize_t received = detail::until_uninterrupted(
        no_answer, [&] { return recv(socket_.get(), &reply, sizeof reply, 0); });
    if (received != sizeof reply)
      throw std::system_error(ECONNRESET, std::generic_category(), no_answer);
    if (const auto code = static_cast<CUresult>(reply.driver_error)) {
      throw error(code,
                  "the process that shared this memory cannot export it; its driver gave code " +
                      std::to_string(code));
    }
    if (reply.size == 0) {
      throw std::invalid_argument(
          "holdfast: the handle of shared memory is damaged, or its sender has released the "
          "memory");
    }
    return {reply.size, receive_descriptor(socket_.get())};
  }

 private:
  static constexpr timeval timeout{.tv_sec = 60, .tv_usec = 0};

  page_protocol::ticket ticket_;
  file_descriptor socket_;
};

/// Addresses, and the pages that have been mapped at their start.
class page_mapping {
 public:
  page_mapping(int device, std::size_t size) : device_(device), size_(size) {
    const auto active = device_.activate();
    driver::api().address_reserve(&begin_, size, 0, 0, 0);
  }
  page_mapping(const page_mapping&) = delete;
  page_mapping& operator=(const page_mapping&) = delete;

  ~page_mapping() {
    // Unmapping does not wait for the kernels that use the pages.
    if (is_accessible_) driver::clean_up([&] { device_.primary().wait_for_all_work(); });
    if (mapped_ != 0) driver::clean_up([&] { driver::api().page_unmap(begin_, mapped_); });
    driver::clean_up([&] { driver::api().address_free(begin_, size_); });
  }

  void* begin() const noexcept { return reinterpret_cast<void*>(begin_); }
  std::size_t mapped() const noexcept { return mapped_; }

  void append(const fetched_page& page) {
    const driver::table& cuda = driver::api();
    const auto active = device_.activate();
    CUmemGenericAllocationHandle handle{};
    cuda.page_import(&handle, reinterpret_cast<void*>(std::intptr_t{page.descriptor.get()}),
                     CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR);
    const CUresult code = cuda.page_map.raw(begin_ + mapped_, page.size, 0, handle, 0);
    cuda.page_release.or_report(handle);
    if (code != CUDA_SUCCESS) driver::fail(cuda.page_map.name, code);
    mapped_ += page.size;
  }

  void grant_access() {
    const auto active = device_.activate();
    for (int user = 0, count = device_count(); user < count; ++user) {
      int has_access = 1;
      if (user != device_.ordinal()) {
        driver::api().device_can_access_peer(&has_access, user, device_.ordinal());
      }
      const CUmemAccessDesc access = driver::access_for(user, true);
      if (has_access != 0) driver::api().page_set_access(begin_, size_, &access, 1);
    }
    is_accessible_ = true;
  }

 private:
  driver::device device_;
  CUdeviceptr begin_ = 0;
  std::size_t size_;
  std::size_t mapped_ = 0;
  bool is_accessible_ = false;
};

std::shared_ptr<void> map_shared_pages(const page_protocol::ticket& ticket, int device) {
  const page_source source(ticket);
  // The sender vouches for the size by answering, so this comes before addresses are reserved.
  const fetched_page first = source.fetch(0);
  const auto mapping = std::make_shared<page_mapping>(device, ticket.pages.size);
  mapping->append(first);
  while (mapping->mapped() < ticket.pages.size) mapping->append(source.fetch(mapping->mapped()));
  mapping->grant_access();
  return {mapping, mapping->begin()};
}

/// Lets the tensors that lie in the same pages have one mapping. Its lock is never held while a
/// sender is asked.
class mapping_cache {
 public:
  using key = std::pair<std::string, int>;

  std::shared_ptr<void> find(const key& wanted) {
    const std::lock_guard lock(mutex_);
    const auto found = mappings_.find(wanted);
    return found != mappings_.end() ? found->second.lock() : nullptr;
  }

  void add(const key& name, const std::shared_ptr<void>& mapping) {
    const std::lock_guard lock(mutex_);
    std::erase_if(mappings_, [](const auto& entry) { return entry.second.expired(); });
    mappings_[name] = mapping;
  }

 private:
  std::mutex mutex_;
  std::map<key, std::weak_ptr<void>> mappings_;
};

}  // namespace

std::shared_ptr<void> import_pages(const std::string& handle, int device) {
  if (!handle.starts_with(page_protocol::magic)) return nullptr;
  page_protocol::ticket ticket{};
  if (handle.size() != page_protocol::magic.size() + sizeof ticket) {
    throw std::invalid_argument("holdfast: the handle of shared memory is damaged");
  }
  std::memcpy(&ticket, &handle[page_protocol::magic.size()], sizeof ticket);

  driver::refuse_if_forked();
  static auto* const cache = new mapping_cache();  // Other threads may import during exit.
  const mapping_cache::key name{handle, device};
  std::shared_ptr<void> mapping = cache->find(name);
  if (!mapping) {
    mapping = map_shared_pages(ticket, device);
    cache->add(name, mapping);
  }
  return mapping;
}

}  // namespace holdfast::framework
