#include "model/subject.hpp"

#include <stdexcept>
#include <type_traits>

#include <holdfast/holdfast.hpp>

namespace holdfast::test::model {
namespace {

template <class Resource>
class erased final : public subject {
 public:
  template <class Options>
  erased(const recipe& wanted, const Options& options) : subject(wanted), resource_(options) {}

  void* allocate(stream_ref stream, std::size_t bytes, std::size_t alignment) override {
    return resource_.allocate(stream, bytes, alignment);
  }
  void* allocate_sync(std::size_t bytes, std::size_t alignment) override {
    return resource_.allocate_sync(bytes, alignment);
  }
  void deallocate(stream_ref stream, void* block, std::size_t bytes) override {
    resource_.deallocate(stream, block, bytes);
  }
  void deallocate_sync(void* block, std::size_t bytes) override {
    resource_.deallocate_sync(block, bytes);
  }
  void record_use(stream_ref stream, void* block, std::size_t bytes) override {
    resource_.record_use(stream, block, bytes);
  }
  void attach(stream_ref capturing, void* block, std::size_t bytes) override {
    resource_.attach(capturing, block, bytes);
  }
  void attach(graph& owner, void* block, std::size_t bytes) override {
    resource_.attach(owner, block, bytes);
  }
  void attach(CUgraph owner, void* block, std::size_t bytes) override {
    resource_.attach(owner, block, bytes);
  }
  void flush([[maybe_unused]] stream_ref stream) override {
    if constexpr (requires { resource_.flush(stream); }) resource_.flush(stream);
  }
  void deallocate_by_address([[maybe_unused]] std::optional<stream_ref> stream,
                             [[maybe_unused]] void* block) override {
    if constexpr (requires { resource_.deallocate_sync(block); }) {
      stream ? resource_.deallocate(*stream, block) : resource_.deallocate_sync(block);
    }
  }
  void set_limit([[maybe_unused]] std::size_t bytes) override {
    if constexpr (requires { resource_.set_limit(bytes); }) resource_.set_limit(bytes);
  }
  void validate() override {
    if constexpr (requires { resource_.snapshot(); }) resource_.validate();
  }
  const device_arena& pages() const override {
    if constexpr (std::is_same_v<Resource, device_arena>) return resource_;
    throw std::logic_error("this resource maps no pages");
  }
  void trim(std::size_t keep) override { resource_.trim(keep); }
  statistics stats() override { return resource_.stats(); }

 private:
  Resource resource_;
};

}  // namespace

std::unique_ptr<subject> subject::make(const recipe& wanted) {
  arena_options arena{
      .limit = wanted.limit, .initial_size = wanted.initial_size, .budget = wanted.budget};
  const pool_options pool{.limit = wanted.limit, .initial_size = wanted.initial_size};
  switch (wanted.type) {
    case species::classic_arena:
      arena.backing = arena_backing::classic;
      [[fallthrough]];
    case species::device_arena:
      return std::make_unique<erased<device_arena>>(wanted, arena);
    case species::pinned_arena:
      return std::make_unique<erased<pinned_arena>>(wanted, arena);
    case species::managed_arena:
      return std::make_unique<erased<managed_arena>>(wanted, arena);
    case species::device_pool:
      return std::make_unique<erased<device_pool>>(wanted, pool);
    case species::pinned_pool:
      return std::make_unique<erased<pinned_pool>>(wanted, pool);
    case species::managed_pool:
      return std::make_unique<erased<managed_pool>>(wanted, pool);
  }
  return nullptr;
}

}  // namespace holdfast::test::model
