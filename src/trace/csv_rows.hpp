// Rows of a CSV stream with the line that each starts on. libcsv does the parsing.
#pragma once

#include <csv.h>

#include <algorithm>
#include <cerrno>
#include <istream>
#include <string>
#include <string_view>
#include <system_error>
#include <vector>

#include "file_kind.hpp"
#include "trace.hpp"

namespace holdfast::trace {

struct csv_row {
  std::vector<std::string> fields;
  std::size_t line = 0;
  bool ended = true;        ///< False for a last row with no line break: it may be incomplete.
  bool open_quote = false;  ///< The input stopped inside the quotes of the last field.
};

class csv_rows {
 public:
  enum class part { head, body };

  explicit csv_rows(std::istream& input) : input_(input) {
    csv_init(&parser_, CSV_STRICT);
    // A row ends only where getline ends one, so that lines are counted in one place.
    csv_set_term_func(&parser_, [](unsigned char c) -> int { return c == '\n'; });
    csv_set_space_func(&parser_,
                       [](unsigned char c) -> int { return c == ' ' || c == '\t' || c == '\r'; });
    csv_set_blk_size(&parser_, std::size_t{1} << 16);
  }
  csv_rows(const csv_rows&) = delete;
  csv_rows& operator=(const csv_rows&) = delete;
  ~csv_rows() { csv_free(&parser_); }

  /// The next row that has any text, valid until the next call; nullptr at the end. A row up to the
  /// header chooses the separator from then on, and may have stray quotes, as a title may.
  const csv_row* next(part where = part::body) {
    while (parse_row(where == part::head)) {
      if (!std::ranges::all_of(row_.fields, &std::string::empty)) return &row_;
    }
    return nullptr;
  }

  char separator() const { return separator_; }

 private:
  void choose_separator() {
    std::string bare;
    bool quoted = false;
    for (const char c : text_) {
      quoted = quoted != (c == '"');
      if (!quoted) bare += c;
    }
    const auto lacks = [&](char c) { return bare.find(c) == std::string::npos; };
    separator_ = !lacks(',') ? ',' : !lacks(';') ? ';' : '\t';
    csv_set_delim(&parser_, static_cast<unsigned char>(separator_));
  }

  bool parse_row(bool in_head) {
    row_.fields.clear();
    row_.line = lines_ + 1;
    row_.open_quote = complete_ = false;
    while (std::getline(input_, text_)) {
      if (++lines_ == 1) refuse_other_kinds(text_);
      if (lines_ == 1 && text_.starts_with("\xEF\xBB\xBF")) text_.erase(0, 3);
      row_.ended = !input_.eof();
      if (text_.ends_with('\r')) text_.pop_back();
      const bool blank = text_.find_first_not_of(" \t\r") == std::string::npos;
      if (blank && lines_ == row_.line) return true;
      if (in_head && lines_ == row_.line) choose_separator();
      text_ += '\n';
      if (csv_parse(&parser_, text_.data(), text_.size(), on_field, on_row, this) != text_.size()) {
        csv_fini(&parser_, nullptr, nullptr, nullptr);
        row_.fields = {text_};
        if (in_head) return true;
        throw parse_error(row_.line,
                          "stray quote; quote the whole field and double the quotes inside it");
      }
      if (complete_) return true;
    }
    if (input_.bad())
      throw std::system_error(errno, std::generic_category(), "cannot read the trace");
    if (lines_ < row_.line) return false;
    csv_fini(&parser_, on_field, on_row, this);
    row_.ended = false;
    row_.open_quote = true;
    return true;
  }

  static void on_field(void* text, std::size_t size, void* self) {
    static_cast<csv_rows*>(self)->row_.fields.emplace_back(
        std::string_view(static_cast<const char*>(text), size));
  }
  static void on_row(int /*terminator*/, void* self) {
    static_cast<csv_rows*>(self)->complete_ = true;
  }

  std::istream& input_;
  csv_parser parser_{};
  csv_row row_;
  std::string text_;
  std::size_t lines_ = 0;
  char separator_ = ',';
  bool complete_ = false;
};

}  // namespace holdfast::trace
