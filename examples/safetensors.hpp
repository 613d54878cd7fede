// Reads safetensors files where they lie, by mapping them. An engine has a reader of its own.
#pragma once

#include <fcntl.h>
#include <sys/mman.h>
#include <unistd.h>

#include <charconv>
#include <cstring>
#include <falchion/falchion.hpp>
#include <filesystem>
#include <map>
#include <memory>
#include <stdexcept>
#include <string>
#include <vector>

namespace example {

struct StoredTensor {
  std::string dtype;  ///< as the file spells it, such as "F8_E4M3"
  std::vector<int64_t> shape;
  std::string_view bytes;
};

/// The little JSON that a header has: objects of strings and of lists of integers. Escapes stay as they are written.
class HeaderReader {
 public:
  explicit HeaderReader(std::string_view text) : text_(text) {}

  /// Calls read_value(key) for each member.
  template <class ReadValue>
  void object(const ReadValue& read_value) {
    list('{', '}', [&] {
      const std::string key = string();
      expect(':');
      read_value(key);
    });
  }

  std::string string() {
    expect('"');
    size_t end = 0;
    while (end < text_.size() && text_[end] != '"') end += text_[end] == '\\' ? 2 : 1;
    std::string value(text_.substr(0, end));
    text_.remove_prefix(value.size());
    expect('"');
    return value;
  }

  std::vector<int64_t> integers() {
    std::vector<int64_t> values;
    list('[', ']', [&] {
      skip_spaces();
      const auto [end, error] = std::from_chars(text_.data(), text_.data() + text_.size(), values.emplace_back());
      if (error != std::errc() || values.back() < 0) throw std::runtime_error("a size in its header is not one");
      text_.remove_prefix(end - text_.data());
    });
    return values;
  }

 private:
  template <class ReadItem>
  void list(char open, char close, const ReadItem& read_item) {
    expect(open);
    if (take(close)) return;
    do read_item();
    while (take(','));
    expect(close);
  }

  void skip_spaces() { text_.remove_prefix(std::min(text_.find_first_not_of(" \t\r\n"), text_.size())); }

  bool take(char wanted) {
    skip_spaces();
    const bool found = text_.starts_with(wanted);
    text_.remove_prefix(found ? 1 : 0);
    return found;
  }

  void expect(char wanted) {
    if (!take(wanted)) throw std::runtime_error(std::string("its header lacks a ") + wanted);
  }

  std::string_view text_;
};

/// One file, or all the shards in a folder.
class Checkpoint {
 public:
  explicit Checkpoint(const std::filesystem::path& path) {
    if (!std::filesystem::is_directory(path)) {
      add(path);
      return;
    }
    for (const auto& entry : std::filesystem::directory_iterator(path)) {
      if (entry.path().extension() == ".safetensors") add(entry.path());
    }
  }

  [[nodiscard]] bool has(const std::string& name) const { return tensors_.contains(name); }

  /// A tensor of that type, whose elements take so many bytes each.
  [[nodiscard]] const StoredTensor& at(const std::string& name, std::string_view dtype, size_t element_bytes) const {
    if (!has(name)) throw std::runtime_error("the checkpoint has no " + name);
    const StoredTensor& tensor = tensors_.at(name);
    if (tensor.dtype != dtype) throw std::runtime_error(name + " is " + tensor.dtype + ", not " + std::string(dtype));
    auto bytes = double(element_bytes);  // which cannot overflow
    for (const int64_t size : tensor.shape) bytes *= double(size);
    if (bytes != double(tensor.bytes.size())) throw std::runtime_error(name + " does not have its shape's bytes");
    return tensor;
  }

  [[nodiscard]] std::vector<float> floats(const std::string& name) const {
    const std::string_view bytes = at(name, "F32", sizeof(float)).bytes;
    std::vector<float> values(bytes.size() / sizeof(float));
    bytes.copy(reinterpret_cast<char*>(values.data()), bytes.size());  // the file may not align them
    return values;
  }

 private:
  void add(const std::filesystem::path& path) try {
    std::string_view rest = map(path);
    uint64_t header_bytes = 0;
    rest.remove_prefix(rest.copy(reinterpret_cast<char*>(&header_bytes), sizeof(header_bytes)));
    if (header_bytes > rest.size()) throw std::runtime_error("it ends within its header");
    const std::string_view data = rest.substr(header_bytes);

    HeaderReader header(rest.substr(0, header_bytes));
    header.object([&](const std::string& name) {
      if (name == "__metadata__") return header.object([&](const std::string& /*key*/) { header.string(); });
      StoredTensor& tensor = tensors_[name];
      header.object([&](const std::string& key) {
        if (key == "dtype") {
          tensor.dtype = header.string();
        } else if (key == "shape") {
          tensor.shape = header.integers();
        } else if (const auto span = header.integers(); span.size() == 2 && span[0] <= span[1]) {
          if (size_t(span[1]) > data.size()) throw std::runtime_error("it ends within " + name);
          tensor.bytes = data.substr(span[0], span[1] - span[0]);
        }
      });
    });
  } catch (const std::exception& error) {
    throw std::runtime_error(path.string() + " cannot be read as safetensors: " + error.what());
  }

  std::string_view map(const std::filesystem::path& path) {
    const size_t size = std::filesystem::file_size(path);
    if (size == 0) return {};
    const int file = open(path.c_str(), O_RDONLY);
    void* const start = file < 0 ? MAP_FAILED : mmap(nullptr, size, PROT_READ, MAP_PRIVATE, file, 0);
    const int cause = errno;
    if (file >= 0) close(file);
    if (start == MAP_FAILED) throw std::runtime_error(std::strerror(cause));
    mappings_.emplace_back(start, [size](void* mapped) { munmap(mapped, size); });
    return {static_cast<const char*>(start), size};
  }

  std::map<std::string, StoredTensor> tensors_;
  std::vector<std::shared_ptr<void>> mappings_;
};

}  // namespace example
