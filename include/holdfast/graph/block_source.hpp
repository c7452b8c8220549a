#pragma once

#include <functional>
#include <memory>

#include <holdfast/pending/pending_frees.hpp>

namespace holdfast::inline HOLDFAST_RELEASE::detail {

/// What the ledger needs from its resource.
class block_source : public std::enable_shared_from_this<block_source> {
 public:
  virtual ~block_source() = default;

  /// A block that no queued work uses. It may come back in parts. Rather than fail, this gives
  /// `nowhere` if the caller `has_other_hope()` by then.
  virtual address acquire(const placement::request& wanted,
                          const std::function<bool()>& has_other_hope) = 0;
  /// Takes back a range that no queued work uses.
  virtual void release(range unused) = 0;
  /// Acquires exactly this range, which follows an acquired one, if that needs no wait.
  virtual bool extend(range next) = 0;
  /// Takes back from limbo a little of what has finished.
  virtual void collect_some() = 0;
  /// Whether a block may span `at`. Makes no driver call.
  virtual bool joins(address at) noexcept = 0;
  /// Gives back what dead graphs left. It may wait, so it is not for a driver callback.
  virtual void clean_up_after_graphs() = 0;
};

}  // namespace holdfast::inline HOLDFAST_RELEASE::detail
