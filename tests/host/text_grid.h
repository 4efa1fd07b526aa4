// A matrix of short texts, printed with its axes.
#pragma once

#include <algorithm>
#include <cstdint>
#include <initializer_list>
#include <iomanip>
#include <map>
#include <sstream>
#include <string>
#include <utility>
#include <vector>

namespace tileformer {

template <class... Parts>
std::string text(const Parts&... parts) {
  std::ostringstream stream;
  (stream << ... << parts);
  return stream.str();
}

// One digit of an index, labelled 0, step, 2 * step and so on.
struct Level {
  std::string name;
  int64_t extent;
  int64_t step = 1;
};

struct Axis {
  static constexpr int64_t kGap = -1;

  Axis(std::initializer_list<Level> digits) : levels(digits) {}

  std::vector<Level> levels;                         // the slowest first
  std::vector<std::pair<int64_t, int64_t>> skipped;  // first and last index of each gap

  // The indices that one value of each level from `first` on spans.
  int64_t span(size_t first) const {
    return first == levels.size() ? 1 : levels[first].extent * span(first + 1);
  }

  // Empty unless this level's digit changes at `index`.
  std::string label(size_t level, int64_t index) const {
    if (index == kGap) return "..";
    if (index % span(level + 1) != 0) return "";
    return text(index % span(level) / span(level + 1) * levels[level].step);
  }

  std::vector<int64_t> shown() const {
    std::vector<int64_t> indices;
    for (int64_t index = 0; index < span(0); ++index) {
      const auto gap = std::ranges::find(skipped, index, &std::pair<int64_t, int64_t>::first);
      indices.push_back(gap == skipped.end() ? index : kGap);
      if (gap != skipped.end()) index = gap->second;
    }
    return indices;
  }
};

class TextGrid {
 public:
  // A bar stands before every `columns_a_group` columns; by default, only before the first.
  TextGrid(std::string title, Axis rows, Axis columns, int64_t columns_a_group = INT64_MAX)
      : title_(std::move(title)),
        rows_(std::move(rows)),
        columns_(std::move(columns)),
        columns_a_group_(columns_a_group) {}

  std::string& at(int64_t row, int64_t column) { return cells_[{row, column}]; }

  // Counting row by row.
  std::string& at(int64_t index) { return at(index / columns_.span(0), index % columns_.span(0)); }

  std::string print() const {
    std::vector<Line> lines;
    for (size_t level = 0; level < columns_.levels.size(); ++level) {
      Line margin(rows_.levels.size());
      margin.back() = columns_.levels[level].name;
      lines.push_back(line(margin, [&](int64_t column) { return columns_.label(level, column); }));
    }
    for (const int64_t row : rows_.shown()) {
      Line margin;
      for (size_t level = 0; level < rows_.levels.size(); ++level) {
        const std::string label = rows_.label(level, row);
        const bool named = row != Axis::kGap && !label.empty();
        margin.push_back(named ? text(rows_.levels[level].name, ' ', label) : label);
      }
      lines.push_back(line(margin, [&](int64_t column) {
        const auto cell = cells_.find({row, column});
        return cell == cells_.end() ? "" : cell->second;
      }));
    }
    std::vector<std::string> rows = aligned(lines);
    const size_t width = std::ranges::max(rows, {}, &std::string::size).size();
    rows.emplace(rows.begin() + std::ssize(columns_.levels), width, '-');
    std::string result = text(title_, "\n\n");
    for (const std::string& row : rows) result += text(row, '\n');
    return result;
  }

 private:
  using Line = std::vector<std::string>;

  template <class Cell>
  Line line(Line fields, Cell cell) const {
    for (const int64_t column : columns_.shown()) {
      if (column % columns_a_group_ == 0) fields.emplace_back("|");
      fields.push_back(cell(column));
    }
    return fields;
  }

  static std::vector<std::string> aligned(const std::vector<Line>& lines) {
    std::vector<std::string> rows(lines.size());
    for (size_t field = 0; field < lines[0].size(); ++field) {
      size_t width = 0;
      for (const Line& fields : lines) width = std::max(width, fields[field].size());
      for (size_t i = 0; i < lines.size(); ++i) {
        rows[i] += text(std::setw(static_cast<int>(width)), lines[i][field], ' ');
      }
    }
    for (std::string& row : rows) row.erase(row.find_last_not_of(' ') + 1);
    return rows;
  }

  std::string title_;
  Axis rows_;
  Axis columns_;
  int64_t columns_a_group_;
  std::map<std::pair<int64_t, int64_t>, std::string> cells_;
};

}  // namespace tileformer
