#include "../../src/framework/page_sharing.hpp"

#include <sys/resource.h>
#include <sys/socket.h>
#include <sys/wait.h>

#include <array>
#include <csignal>
#include <cstring>
#include <filesystem>
#include <fstream>
#include <functional>
#include <iterator>
#include <optional>
#include <stdexcept>
#include <system_error>
#include <vector>

#include <holdfast/core/stream.hpp>
#include <holdfast/interop/file_descriptor.hpp>

#include "../../src/framework/page_protocol.hpp"
#include "support/support.hpp"

namespace holdfast::test {
namespace {

using framework::import_pages;
using framework::share_pages;
namespace protocol = framework::page_protocol;

/// Pages of device 0, side by side and full of ones, whose handles are released as an arena's are.
class pages {
 public:
  explicit pages(const std::vector<std::size_t>& sizes,
                 CUmemAllocationHandleType type = CU_MEM_HANDLE_TYPE_POSIX_FILE_DESCRIPTOR) {
    for (const std::size_t size : sizes) size_ += size;
    CU(cuMemAddressReserve(&begin_, size_, 0, 0, 0));
    CUmemAllocationProp properties{};
    properties.type = CU_MEM_ALLOCATION_TYPE_PINNED;
    properties.location = {CU_MEM_LOCATION_TYPE_DEVICE, 0};
    properties.requestedHandleTypes = type;
    CUdeviceptr next = begin_;
    for (const std::size_t size : sizes) {
      CUmemGenericAllocationHandle handle{};
      CU(cuMemCreate(&handle, size, &properties, 0));
      CU(cuMemMap(next, size, 0, handle, 0));
      CU(cuMemRelease(handle));
      next += size;
    }
    const CUmemAccessDesc access{properties.location, CU_MEM_ACCESS_FLAGS_PROT_READWRITE};
    CU(cuMemSetAccess(begin_, size_, &access, 1));
    fill(CU_STREAM_LEGACY, at(0), size_, 1);
    synchronize(CU_STREAM_LEGACY);
  }

  void* at(std::size_t offset) const { return reinterpret_cast<void*>(begin_ + offset); }
  std::string share(std::size_t offset, std::size_t size) const {
    return share_pages(0, {begin_ + offset, size});
  }
  std::string share() const { return share(0, size_); }

 private:
  CUdeviceptr begin_ = 0;
  std::size_t size_ = 0;
};

struct channel {
  void send(const std::string& text) const {
    if (::send(end.get(), text.data(), text.size(), MSG_NOSIGNAL) <= 0) hung_up();
  }
  std::string receive() const {
    std::array<char, 256> text{};
    const ssize_t size = ::recv(end.get(), text.data(), text.size(), 0);
    if (size <= 0) hung_up();
    return {text.data(), static_cast<std::size_t>(size)};
  }
  void signal() const { send("."); }
  void await() const { receive(); }
  [[noreturn]] static void hung_up() { throw std::runtime_error("the other process has gone"); }

  file_descriptor end;
};

using role = std::function<void(const channel&)>;

void play(const role& part, const channel& line) {
  try {
    use_device();
    set_diagnostic_handler([](severity, std::string_view text) {
      std::fprintf(stderr, "%s\n", std::string(text).c_str());
      std::abort();  // At exit, a test's failure would come too late.
    });
    part(line);
  } catch (const std::exception& failure) {
    ADD_FAILURE() << failure.what();
  }
}

int status_of(pid_t child) {
  int status = -1;
  waitpid(child, &status, 0);
  return status;
}

/// The sender is the importer's child, and is forked before either has touched CUDA.
void between(const role& sender, const role& importer) {
  in_fresh_process([&] {
    std::array<int, 2> ends{};
    ASSERT_EQ(socketpair(AF_UNIX, SOCK_SEQPACKET, 0, ends.data()), 0);
    const pid_t child = fork();
    ASSERT_GE(child, 0);
    alarm(40);
    close(ends[child == 0 ? 0 : 1]);
    if (child == 0) return play(sender, {file_descriptor(ends[1])});  // exits as its parent does
    play(importer, {file_descriptor(ends[0])});
    int status = 0;
    waitpid(child, &status, 0);  // The importer may have done so already.
    EXPECT_EQ(status, 0) << "the sender failed";
  });
}

/// Shares 6 MiB, which must be full of `expected` when the importer signals.
role lend(std::uint8_t expected) {
  return [=](const channel& line) {
    const pages memory({2 * mib, 4 * mib});
    line.send(memory.share());
    line.await();
    EXPECT_TRUE(holds(memory.at(0), 6 * mib, expected));
  };
}

protocol::ticket ticket_of(const std::string& handle) {
  protocol::ticket ticket{};
  std::memcpy(&ticket, &handle[protocol::magic.size()], sizeof ticket);
  return ticket;
}

file_descriptor connect_to_sender(const protocol::ticket& ticket) {
  file_descriptor made(socket(AF_UNIX, SOCK_SEQPACKET, 0));
  const protocol::socket_address address(ticket.server);
  EXPECT_EQ(connect(made.get(), address.get(), address.size), 0);
  return made;
}

/// The size of the page that the sender offers, or 0.
std::size_t ask_for(const protocol::ticket& ticket, placement::address page) {
  const file_descriptor sender = connect_to_sender(ticket);
  const protocol::request request{ticket.secret, ticket.pages, page};
  protocol::reply reply;
  send(sender.get(), &request, sizeof request, MSG_NOSIGNAL);
  recv(sender.get(), &reply, sizeof reply, 0);
  return reply.size;
}

std::ptrdiff_t open_descriptors() {
  return std::distance(std::filesystem::directory_iterator("/proc/self/fd"), {});
}

void expect_nothing_mapped() {
  const sim::live_objects live = sim::live();
  EXPECT_EQ(live.mappings + live.physical_handles + live.reserved_address_bytes, 0U);
}

TEST(PageSharing, BothSeeTheSharedPagesThroughOneMapping) {
  between(
      [](const channel& line) {
        const pages memory({2 * mib, 6 * mib, 2 * mib, 4 * mib, 2 * mib});
        std::string handle;
        on_other_thread([&] { handle = memory.share(2 * mib, 12 * mib); });
        EXPECT_EQ(handle, memory.share(2 * mib, 12 * mib));
        line.send(handle);
        line.await();
        EXPECT_TRUE(holds(memory.at(0), 9 * mib, 1));
        EXPECT_TRUE(holds(memory.at(9 * mib), 5 * mib, 2));
        EXPECT_TRUE(holds(memory.at(14 * mib), 2 * mib, 1));
        EXPECT_EQ(sim::live().physical_handles, 0U);
      },
      [](const channel& line) {
        const std::string handle = line.receive();
        std::shared_ptr<void> first;
        on_other_thread([&] { first = import_pages(handle, 0); });
        auto second = import_pages(handle, 0);
        EXPECT_EQ(first, second);
        first.reset();
        EXPECT_TRUE(holds(second.get(), 12 * mib, 1));
        fill(CU_STREAM_LEGACY, static_cast<char*>(second.get()) + 7 * mib, 5 * mib, 2);
        on_other_thread([&] { second.reset(); });
        expect_nothing_mapped();
        EXPECT_TRUE(holds(import_pages(handle, 0).get(), 7 * mib, 1));
        line.signal();
      });
}

TEST(PageSharing, MorePagesThanDescriptorsAndAStalledClientAreNoObstacle) {
  constexpr rlim_t spare = 32;
  constexpr std::size_t count = 4 * spare;
  const auto limit_descriptors = [] {
    const rlim_t most = static_cast<rlim_t>(open_descriptors()) + spare;
    const rlimit limit{most, most};
    EXPECT_EQ(setrlimit(RLIMIT_NOFILE, &limit), 0);
  };
  between(
      [&](const channel& line) {
        const pages memory(std::vector(count, 2 * mib));
        limit_descriptors();
        line.send(memory.share());
        line.await();
      },
      [&](const channel& line) {
        const std::string handle = line.receive();
        const file_descriptor stalled = connect_to_sender(ticket_of(handle));
        limit_descriptors();
        EXPECT_TRUE(holds(import_pages(handle, 0).get(), count * 2 * mib, 1));
        for (std::size_t i = 0; i < count; ++i) {
          EXPECT_EQ(ask_for(ticket_of(handle), ticket_of(handle).pages.begin), 2 * mib);
        }
        line.signal();
      });
}

TEST(PageSharing, ReleaseWaitsForQueuedWorkAndNothingHarmsACapture) {
  between(
      [](const channel& line) {
        const pages memory({2 * mib, 4 * mib});
        const stream capturing;
        const native_graph recorded(capturing, [&] {
          line.send(memory.share());
          line.await();
        });
        EXPECT_TRUE(holds(memory.at(0), 6 * mib, 2));
      },
      [](const channel& line) {
        const stream s;
        const stream capturing;
        std::optional<gate> stalled;
        const native_graph recorded(capturing, [&] {
          const auto mapping = import_pages(line.receive(), 0);
          stalled.emplace(s);
          stalled->open_after_ms(100);
          fill(s, mapping.get(), 6 * mib, 2);
        });
        EXPECT_TRUE(stalled->is_open());
        line.signal();
      });
}

TEST(PageSharing, PeersGetAccessWhereTheyCan) {
  SKIP_ON_GPU();
  between(lend(1), [](const channel& line) {
    const std::string handle = line.receive();
    for (const bool possible : {true, false}) {
      sim::set_peer_access(possible);
      const auto mapping = import_pages(handle, 0);
      const CUmemLocation peer{CU_MEM_LOCATION_TYPE_DEVICE, 1};
      unsigned long long flags = 0;
      CU(cuMemGetAccess(&flags, &peer, device_pointer(mapping.get())));
      EXPECT_EQ(flags == CU_MEM_ACCESS_FLAGS_PROT_READWRITE, possible);
    }
    line.signal();
  });
}

TEST(PageSharing, ADamagedHandleIsRefusedAndAForeignOneIsPassedOver) {
  between(lend(1), [](const channel& line) {
    const std::string handle = line.receive();
    EXPECT_EQ(import_pages("", 0), nullptr);
    EXPECT_EQ(import_pages(std::string(sizeof(CUipcMemHandle), 'h'), 0), nullptr);
    EXPECT_THROW(import_pages(handle + '.', 0), std::invalid_argument);
    EXPECT_THROW(import_pages(handle.substr(0, handle.size() - 1), 0), std::invalid_argument);
    EXPECT_THROW(import_pages(handle, 99), error);
    for (std::size_t i = offsetof(protocol::ticket, secret); i < sizeof(protocol::ticket); ++i) {
      std::string damaged = handle;
      damaged[protocol::magic.size() + i] ^= 0x40;
      EXPECT_TRUE(throws_saying<std::exception>([&] { import_pages(damaged, 0); }, "damaged")) << i;
    }
    expect_nothing_mapped();
    line.signal();
  });
}

TEST(PageSharing, OnlyWholeSharedPagesAreHandedOut) {
  between(
      [](const channel& line) {
        const pages memory({2 * mib, 4 * mib, 2 * mib, 2 * mib});
        line.send(memory.share(2 * mib, 4 * mib));
        line.send(memory.share(0, 4 * mib));
        line.send(memory.share(6 * mib, 4 * mib));
        CU(cuMemUnmap(device_pointer(memory.at(8 * mib)), 2 * mib));
        line.send(pages({2 * mib}, CU_MEM_HANDLE_TYPE_NONE).share());
        line.await();
      },
      [](const channel& line) {
        protocol::ticket ticket = ticket_of(line.receive());
        const std::string ends_within_a_page = line.receive();
        const std::string partly_released = line.receive();
        const std::string unshareable = line.receive();
        const placement::address begin = ticket.pages.begin;
        EXPECT_EQ(ask_for(ticket, begin), 4 * mib);
        EXPECT_EQ(ask_for(ticket, begin - 2 * mib), 0U);
        EXPECT_EQ(ask_for(ticket, begin + 2 * mib), 0U);
        EXPECT_EQ(ask_for(ticket, begin + 4 * mib), 0U);
        ticket.pages.size += 2 * mib;
        EXPECT_EQ(ask_for(ticket, begin), 0U);
        EXPECT_THROW(import_pages(ends_within_a_page, 0), std::invalid_argument);
        EXPECT_TRUE(throws_saying<std::invalid_argument>([&] { import_pages(partly_released, 0); },
                                                         "released"));
        EXPECT_TRUE(throws_saying<error>([&] { import_pages(unshareable, 0); }, "cannot export"));
        expect_nothing_mapped();
        line.signal();
      });
}

TEST(PageSharing, AnotherUserGetsNothing) {
  if (geteuid() != 0) GTEST_SKIP() << "only root can become another user";
  between(lend(1), [](const channel& line) {
    const std::string handle = line.receive();
    const protocol::ticket ticket = ticket_of(handle);
    constexpr uid_t nobody = 65534;
    ASSERT_EQ(seteuid(nobody), 0);
    EXPECT_EQ(ask_for(ticket, ticket.pages.begin), 0U);
    EXPECT_TRUE(throws_saying<std::exception>([&] { import_pages(handle, 0); }, "another user"));
    ASSERT_EQ(seteuid(0), 0);
    line.signal();
  });
}

TEST(PageSharing, ADeadSenderIsReportedAtOnceThoughItsChildLives) {
  between(
      [](const channel& line) {
        const pages memory({2 * mib});
        const std::string handle = memory.share();
        if (fork() != 0) return;
        line.send(handle);
        char nothing = 0;
        _exit(static_cast<int>(read(line.end.get(), &nothing, 1)));  // when the importer has ended
      },
      [](const channel& line) {
        const std::string handle = line.receive();
        EXPECT_EQ(status_of(-1), 0);
        EXPECT_TRUE(throws_saying<std::system_error>([&] { import_pages(handle, 0); },
                                                     "must still be running"));
      });
}

TEST(PageSharing, AForkedChildIsRefusedAndReleasesSilentlyAsDoesExit) {
  static std::shared_ptr<void> mapping;  // It is made before the driver, and so outlasts it.
  between(lend(1), [](const channel& line) {
    const std::string handle = line.receive();
    mapping = import_pages(handle, 0);
    const pid_t child = fork();
    if (child == 0) {
      const bool refused = throws_saying<error>([&] { import_pages(handle, 0); }, "forked") &&
                           throws_saying<error>([] { share_pages(0, {}); }, "forked");
      mapping.reset();
      _exit(refused && sim::violations() == 0 ? 0 : 1);
    }
    EXPECT_EQ(status_of(child), 0);
    EXPECT_TRUE(holds(mapping.get(), 6 * mib, 1));
    line.signal();
  });
}

TEST(PageSharing, TheServerTakesNoSignal) {
  in_fresh_process([] {
    use_device();
    const pages memory({2 * mib});
    const std::string handle = memory.share();
    EXPECT_NE(import_pages(handle, 0), nullptr);
    int servers = 0;
    for (const auto& task : std::filesystem::directory_iterator("/proc/self/task")) {
      std::string name;
      std::ifstream(task.path() / "comm") >> name;
      if (name != "holdfast-pages") continue;
      ++servers;
      // Unless it is blocked, this ends the process before the next import has its answer.
      EXPECT_EQ(tgkill(getpid(), std::stoi(task.path().filename()), SIGUSR1), 0);
    }
    EXPECT_EQ(servers, 1);
    EXPECT_NE(import_pages(handle, 0), nullptr);
  });
}

TEST(PageSharing, AFailedImportLeavesNothingBehind) {
  SKIP_ON_GPU();
  between(lend(1), [](const channel& line) {
    const std::string handle = line.receive();
    EXPECT_NE(import_pages(handle, 0), nullptr);
    const std::ptrdiff_t before = open_descriptors();
    for (const auto& [call, nth] : {std::pair("cuMemAddressReserve", 1U),
                                    {"cuMemImportFromShareableHandle", 2},
                                    {"cuMemMap", 1},
                                    {"cuMemMap", 2},
                                    {"cuMemSetAccess", 1}}) {
      sim::fail_named(call, nth, CUDA_ERROR_OUT_OF_MEMORY);
      EXPECT_TRUE(throws_saying<error>([&] { import_pages(handle, 0); }, call));
      expect_nothing_mapped();
    }
    EXPECT_EQ(open_descriptors(), before);
    line.signal();
  });
}

}  // namespace
}  // namespace holdfast::test
