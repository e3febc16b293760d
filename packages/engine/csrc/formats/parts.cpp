// A matrix whose runs of panels have unlike formats, as q, k and v do in most GGUF files.
#include <vector>

#include "formats/format.h"

namespace {

// The arguments of part i have the prefix "i.". A row of activations has each part's form in turn.
struct Parts : Format {
  struct Part {
    std::unique_ptr<Format> format;
    int row_bytes;
  };
  std::vector<Part> parts;

  explicit Parts(const Arguments& args) : Format(args) {
    for (int i = 0;; ++i) {
      const std::string prefix = std::to_string(i) + ".";
      std::vector<Argument> items;
      for (int j = 0; j < args.count; ++j) {
        if (std::strncmp(args.items[j].name, prefix.c_str(), prefix.size())) continue;
        items.emplace_back(args.items[j]).name += prefix.size();
      }
      if (items.empty()) return;
      const Arguments own{items.data(), int(items.size())};
      parts.push_back({make_format(own), own["row_bytes"]});
    }
  }

  int panel_count() const override {
    int count = 0;
    for (const Part& part : parts) count += part.format->panel_count();
    return count;
  }

  void encode(uint8_t* out, const float* x) const override {
    for (const Part& part : parts) part.format->encode(out, x), out += part.row_bytes;
  }

  void multiply(PanelRow* sums, Rows rows, int panel) const override {
    const Part* part = parts.data();
    for (; panel >= part->format->panel_count(); ++part) {
      panel -= part->format->panel_count();
      rows.first += part->row_bytes;
    }
    part->format->multiply(sums, rows, panel);
  }

  void widen(float* out, int output) const override {
    const Part* part = parts.data();
    for (; output >= part->format->panel_count() * kPanel; ++part) {
      output -= part->format->panel_count() * kPanel;
    }
    part->format->widen(out, output);
  }
};

const FormatName<Parts> parts_format("parts");

}  // namespace
