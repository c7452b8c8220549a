// What a process that shares pages and one that imports them say to each other.
//
// A page travels as a file descriptor. Containers forbid taking one from another process with
// pidfd_getfd, so the importer asks for each over a Unix socket. The socket is abstract, which
// leaves no file behind.
#pragma once

#include <cuda.h>
#include <sys/socket.h>
#include <sys/un.h>
#include <unistd.h>

#include <array>
#include <cstddef>
#include <cstdint>
#include <cstdio>
#include <string_view>
#include <type_traits>

#include <holdfast/placement/range.hpp>

namespace holdfast::framework::page_protocol {

/// A handle is this text and then a `ticket`. The number changes whenever this file's types do.
inline constexpr std::string_view magic = "holdfast-1";

using token = std::array<std::uint64_t, 2>;

struct ticket {
  token server;  // names the socket, which anybody can list
  token secret;
  placement::range pages;
};

/// Asks for the page that begins at `page`.
struct request {
  token secret;
  placement::range pages;
  placement::address page;
};

/// The page's descriptor follows, unless `size` is 0.
struct reply {
  std::size_t size = 0;
  std::int64_t driver_error = CUDA_SUCCESS;
};

static_assert(std::has_unique_object_representations_v<ticket>);
static_assert(magic.size() + sizeof(ticket) != sizeof(CUipcMemHandle),
              "PyTorch takes a handle of this length for the driver's");

struct socket_address {
  explicit socket_address(const token& server) noexcept {
    const int length = std::snprintf(&name.sun_path[1], sizeof name.sun_path - 1,
                                     "holdfast-%016lx%016lx", server[0], server[1]);
    size = static_cast<socklen_t>(offsetof(sockaddr_un, sun_path) + 1) +
           static_cast<socklen_t>(length);
  }

  const sockaddr* get() const noexcept { return reinterpret_cast<const sockaddr*>(&name); }

  sockaddr_un name{AF_UNIX, {}};
  socklen_t size = 0;
};

/// An abstract socket has no permissions, so each end checks the other.
inline bool is_same_user(int socket) noexcept {
  ucred peer{};
  socklen_t size = sizeof peer;
  return getsockopt(socket, SOL_SOCKET, SO_PEERCRED, &peer, &size) == 0 && peer.uid == geteuid();
}

}  // namespace holdfast::framework::page_protocol
