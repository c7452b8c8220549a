// An owned file descriptor, and its passage through a Unix socket.
#pragma once

#include <sys/socket.h>
#include <unistd.h>

#include <array>
#include <cerrno>
#include <cstring>
#include <system_error>
#include <utility>

#include <holdfast/platform/version.hpp>

namespace holdfast::inline HOLDFAST_RELEASE {

class file_descriptor {
 public:
  file_descriptor() = default;
  explicit file_descriptor(int adopted) noexcept : number_(adopted) {}
  file_descriptor(file_descriptor&& other) noexcept : number_(other.release()) {}
  file_descriptor& operator=(file_descriptor other) noexcept {
    std::swap(number_, other.number_);
    return *this;
  }
  ~file_descriptor() {
    if (number_ >= 0) ::close(number_);
  }

  int get() const noexcept { return number_; }
  [[nodiscard]] int release() noexcept { return std::exchange(number_, -1); }
  explicit operator bool() const noexcept { return number_ >= 0; }

 private:
  int number_ = -1;
};

namespace detail {

/// One byte, since a descriptor cannot travel alone, and room for the descriptor.
struct descriptor_message {
  descriptor_message() noexcept {
    header.msg_iov = &payload;
    header.msg_iovlen = 1;
    header.msg_control = control.data();
    header.msg_controllen = CMSG_LEN(sizeof(int));  // unpadded: the kernel closes any further ones
  }
  descriptor_message(const descriptor_message&) = delete;
  descriptor_message& operator=(const descriptor_message&) = delete;

  char byte = 0;
  iovec payload{&byte, 1};
  alignas(cmsghdr) std::array<char, CMSG_SPACE(sizeof(int))> control{};
  msghdr header{};
};

template <class Call>
ssize_t until_uninterrupted(const char* purpose, const Call& call) {
  while (true) {
    if (const ssize_t done = call(); done >= 0) return done;
    if (errno != EINTR) throw std::system_error(errno, std::generic_category(), purpose);
  }
}

}  // namespace detail

/// Sends a duplicate over a connected Unix socket. Throws `std::system_error`.
inline void send_descriptor(int socket, const file_descriptor& descriptor) {
  detail::descriptor_message message;
  cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  rights->cmsg_level = SOL_SOCKET;
  rights->cmsg_type = SCM_RIGHTS;
  rights->cmsg_len = CMSG_LEN(sizeof(int));
  const int number = descriptor.get();
  std::memcpy(CMSG_DATA(rights), &number, sizeof number);
  detail::until_uninterrupted("holdfast: sending a descriptor",
                              [&] { return ::sendmsg(socket, &message.header, MSG_NOSIGNAL); });
}

/// Waits for what `send_descriptor` sent. Throws `std::system_error`, also if the peer has gone.
inline file_descriptor receive_descriptor(int socket) {
  constexpr const char* purpose = "holdfast: receiving a descriptor";
  detail::descriptor_message message;
  const ssize_t received = detail::until_uninterrupted(
      purpose, [&] { return ::recvmsg(socket, &message.header, MSG_CMSG_CLOEXEC); });
  const cmsghdr* const rights = CMSG_FIRSTHDR(&message.header);
  if (rights == nullptr || rights->cmsg_level != SOL_SOCKET || rights->cmsg_type != SCM_RIGHTS ||
      rights->cmsg_len != CMSG_LEN(sizeof(int))) {
    throw std::system_error(received == 0 ? ECONNRESET : EBADMSG, std::generic_category(), purpose);
  }
  int number = -1;
  std::memcpy(&number, CMSG_DATA(rights), sizeof number);
  return file_descriptor(number);
}

}  // namespace holdfast::inline HOLDFAST_RELEASE
