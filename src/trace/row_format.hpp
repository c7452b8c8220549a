// What the text of one row means in each of the three formats.
#pragma once

#include <algorithm>
#include <array>
#include <bit>
#include <cctype>
#include <charconv>
#include <cstdint>
#include <optional>
#include <span>
#include <string>
#include <string_view>
#include <utility>

#include "csv_rows.hpp"
#include "trace.hpp"

namespace holdfast::trace {

struct entry {
  operation op = operation::allocate;
  std::uint64_t key = 0;  ///< The address, or the id in a three-column trace.
  std::uint64_t bytes = 0;
  std::uint64_t alignment = 256;
  std::uint64_t thread = 0;
  std::optional<std::uint64_t> stream, nanoseconds, reserved;
  bool captured = false;
  std::string_view label;
};

class row_format {
 public:
  /// Consumes the title rows and the version row, if there are any, and the header.
  explicit row_format(csv_rows& rows) {
    constexpr std::size_t most_titles = 20;
    row_ = rows.next(csv_rows::part::head);
    if (row_ == nullptr) throw parse_error(1, "the file is empty");
    const std::size_t first_line = row_->line;
    while (!read_header(rows)) {
      row_ = rows.next(csv_rows::part::head);
      if (row_ != nullptr && ++titles_ <= most_titles) continue;
      throw parse_error(first_line, "expected a header, which is holdfast-trace,1 or " +
                                        join(three_columns) + " or " + join(rmm_columns));
    }
    separator_ = rows.separator();
  }

  std::size_t titles() const { return titles_; }
  format source() const { return source_; }

  /// Whether a row that `decode` refused may be one that its writer did not finish.
  bool cut_off(const csv_row& row) const {
    const std::string_view last = row.fields.back();
    if (row.open_quote) {  // A stray quote would have swallowed whole rows.
      return std::cmp_less(std::ranges::count(last.substr(last.find('\n')), separator_),
                           width_ - 1);
    }
    if (row.ended || row.fields.size() > width_) return false;
    const bool lacks_last_number = source_ != format::holdfast && (last.empty() || last == "0x");
    return row.fields.size() < width_ || lacks_last_number;
  }

  entry decode(const csv_row& row) {
    row_ = &row;
    const auto& fields = row.fields;
    if (row.open_quote) refuse("a quote is never closed");
    if (fields.size() < width_ ||
        !std::ranges::all_of(std::span(fields).subspan(width_), &std::string::empty)) {
      refuse("expected " + std::to_string(width_) + " fields, found " +
             std::to_string(fields.size()));
    }
    if (source_ == format::holdfast) return decode_holdfast();
    return source_ == format::rmm ? decode_rmm() : decode_three_columns();
  }

 private:
  using names = std::span<const std::string_view>;
  static constexpr auto holdfast_columns =
      std::to_array<std::string_view>({"time", "thread", "stream", "capture", "op", "address",
                                       "bytes", "alignment", "reserved", "label"});
  static constexpr auto three_columns = std::to_array<std::string_view>({"op", "id", "bytes"});
  static constexpr auto rmm_columns =
      std::to_array<std::string_view>({"Thread", "Time", "Action", "Pointer", "Size", "Stream"});

  /// False for a title.
  bool read_header(csv_rows& rows) {
    if (same_word(row_->fields[0], "holdfast-trace")) {
      const std::string version = row_->fields.size() > 1 ? row_->fields[1] : "";
      if (version != "1") refuse("this program reads format version 1, not " + quote(version));
      const std::size_t line = row_->line;
      row_ = rows.next(csv_rows::part::head);
      if (row_ == nullptr) throw parse_error(line + 1, "the header is missing");
      if (find_columns(holdfast_columns)) return true;
      refuse("expected the header " + join(holdfast_columns));
    }
    source_ = format::three_column;
    if (find_columns(three_columns)) return true;
    source_ = format::rmm;
    if (find_columns(rmm_columns)) return true;
    source_ = format::holdfast;
    if (find_columns(holdfast_columns)) return true;
    for (const names wanted : {names(holdfast_columns), names(rmm_columns), names(three_columns)}) {
      refuse_if_nearly(wanted);
    }
    return false;
  }

  void refuse_if_nearly(names wanted) const {
    const auto is_amiss = [&](std::string_view name) { return count_of(name) != 1; };
    if (std::ranges::count_if(wanted, is_amiss) != 1) return;
    refuse("the header needs exactly one column " + quote(*std::ranges::find_if(wanted, is_amiss)));
  }

  std::ptrdiff_t count_of(std::string_view name) const {
    return std::ranges::count_if(row_->fields, [&](const auto& f) { return same_word(f, name); });
  }

  entry decode_holdfast() const {
    enum : std::uint8_t { time, thread, stream, capture, op, address, bytes, align, held, label };
    entry e;
    e.op = operation_in(op, std::to_array<std::string_view>({"alloc", "free", "fail", "trim"}));
    e.nanoseconds = number(time);
    e.thread = number(thread);
    if (!text(stream).empty()) e.stream = number(stream, 16);
    e.captured = number(capture) != 0;
    e.key = number(address, 16);
    e.bytes = number(bytes);
    e.alignment = number(align);
    if (e.op == operation::allocate && !std::has_single_bit(e.alignment)) {
      refuse_field(align, "a power of two");
    }
    if (!text(held).empty()) e.reserved = number(held);
    e.label = text(label);
    return e;
  }

  entry decode_three_columns() const {
    enum : std::uint8_t { op, id, bytes };
    entry e;
    e.op = operation_in(op, std::to_array<std::string_view>({"alloc", "free"}));
    e.key = number(id);
    e.bytes = number(bytes);
    e.stream = 0;
    return e;
  }

  entry decode_rmm() {
    enum : std::uint8_t { thread, time, action, pointer, size, stream };
    entry e;
    e.op = operation_in(action,
                        std::to_array<std::string_view>({"allocate", "free", "allocate failure"}));
    e.thread = number(thread);
    e.key = number(pointer, 16);
    e.bytes = number(size);
    e.stream = number(stream, 16);

    // The log has no date. Threads may stamp rows slightly out of order, also around midnight.
    constexpr std::int64_t day = 86'400'000'000'000;
    const std::int64_t now = time_of_day(time);
    std::int64_t step = now - previous_time_.value_or(now);
    if (step < -day / 2) step += day;
    if (step > day - day / 1440) step -= day;
    previous_time_ = now;
    if (__builtin_add_overflow(elapsed_, step, &elapsed_)) refuse_field(time, "in order");
    e.nanoseconds = std::max<std::int64_t>(elapsed_, 0);
    return e;
  }

  std::int64_t time_of_day(std::size_t column) const {
    const std::string_view s = text(column);
    if (s.size() >= 8 && s[2] == ':' && s[5] == ':' &&
        (s.size() == 8 || s[8] == '.' || s[8] == ',')) {
      std::string digits(s.substr(std::min<std::size_t>(9, s.size())));
      digits.resize(9, '0');
      const auto hours = parse(s.substr(0, 2)), minutes = parse(s.substr(3, 2));
      const auto seconds = parse(s.substr(6, 2)), fraction = parse(digits);
      if (hours.value_or(24) < 24 && minutes.value_or(60) < 60 && seconds.value_or(61) < 61 &&
          fraction) {
        return static_cast<std::int64_t>(
            ((*hours * 60 + *minutes) * 60 + *seconds) * 1'000'000'000 + *fraction);
      }
    }
    refuse_field(column, "a time such as 14:21:19.998533");
  }

  /// `words` are in the order of `operation`.
  operation operation_in(std::size_t column, names words) const {
    for (std::size_t i = 0; i < words.size(); ++i) {
      if (same_word(text(column), words[i])) return static_cast<operation>(i);
    }
    refuse_field(column, "one of " + join(words));
  }

  std::uint64_t number(std::size_t column, int base = 10) const {
    std::string_view digits = text(column);
    if (base == 16 && same_word(digits, "(nil)")) return 0;  // printf's null pointer
    if (base == 16 && same_word(digits.substr(0, 2), "0x")) digits.remove_prefix(2);
    if (const auto value = parse(digits, base)) return *value;
    refuse_field(column, base == 16 ? "a 64-bit hexadecimal number"
                                    : "a whole number below 2^64, in plain digits");
  }

  static std::optional<std::uint64_t> parse(std::string_view digits, int base = 10) {
    std::uint64_t value = 0;
    const char* const last = digits.data() + digits.size();
    // NOLINTNEXTLINE(bugprone-suspicious-stringview-data-usage): `last` bounds it
    const auto [end, status] = std::from_chars(digits.data(), last, value, base);
    return status == std::errc{} && end == last ? std::optional(value) : std::nullopt;
  }

  /// Columns may come in any order, and among others.
  bool find_columns(names wanted) {
    const auto& fields = row_->fields;
    for (std::size_t i = 0; i < wanted.size(); ++i) {
      const auto is_wanted = [&](const std::string& f) { return same_word(f, wanted[i]); };
      if (count_of(wanted[i]) != 1) return false;
      position_[i] =
          static_cast<std::size_t>(std::ranges::find_if(fields, is_wanted) - fields.begin());
    }
    columns_ = wanted;
    width_ = fields.size();
    while (fields[width_ - 1].empty()) --width_;
    return true;
  }

  std::string_view text(std::size_t column) const { return row_->fields[position_[column]]; }

  static bool same_word(std::string_view a, std::string_view b) {
    return a == b || std::ranges::equal(a, b, [](unsigned char x, unsigned char y) {
             return std::tolower(x) == std::tolower(y);
           });
  }

  static std::string join(names words) {
    std::string all;
    for (const std::string_view word : words) all.append(all.empty() ? "" : ",").append(word);
    return all;
  }

  /// Short, and safe to print on a terminal.
  static std::string quote(std::string_view value) {
    std::string shown = "'";
    for (const char c : value.substr(0, 40)) shown += c >= ' ' && c <= '~' ? c : '?';
    return shown + (value.size() > 40 ? "...'" : "'");
  }

  [[noreturn]] void refuse(const std::string& problem) const {
    throw parse_error(row_->line, problem);
  }
  [[noreturn]] void refuse_field(std::size_t column, const std::string& expected) const {
    refuse(std::string(columns_[column]) + " is " + quote(text(column)) + ", but must be " +
           expected);
  }

  const csv_row* row_ = nullptr;
  format source_ = format::holdfast;
  names columns_;
  std::array<std::size_t, holdfast_columns.size()> position_{};
  std::size_t width_ = 0;
  std::size_t titles_ = 0;
  char separator_ = ',';
  std::optional<std::int64_t> previous_time_;
  std::int64_t elapsed_ = 0;
};

}  // namespace holdfast::trace
