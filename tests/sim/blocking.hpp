// Calls that block inside the driver. They let go of the lock while they do.
#pragma once

#include "streams.hpp"

namespace holdfast::sim {

void block_call(const char* name, std::uint64_t n);
void mark_full(const stream& s);
void unblock_calls();
std::size_t count_blocked();
void change_waits_block_launches(bool block);

/// Every call passes here first.
void block_if_asked(const char* name);
/// Every call that queues something on a stream passes here first.
void wait_for_room(const stream& s);
/// Waits for all of the context's work, as a free does.
void wait_and_block_launches(context& ctx);

}  // namespace holdfast::sim
