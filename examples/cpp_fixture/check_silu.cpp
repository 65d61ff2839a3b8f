// Checks a C++ kernel against a fixture, with no Python and no library:
//
//   gradoracle fixtures write golden --ops silu --dtypes float32
//   c++ -O2 examples/cpp_fixture/check_silu.cpp -o check_silu
//   ./check_silu golden/*.safetensors
//
// The reader is for files that you wrote yourself, on a little-endian machine. In a real project,
// parse the header with your JSON library.

#include <cmath>
#include <cstdint>
#include <cstdio>
#include <cstring>
#include <fstream>
#include <iterator>
#include <stdexcept>
#include <string>
#include <vector>

static float sigmoid(float x) { return 1.0f / (1.0f + std::exp(-x)); }
static float silu(float x) { return x * sigmoid(x); }
static float silu_backward(float grad, float x) {
    float s = sigmoid(x);
    return grad * s * (1.0f + x * (1.0f - s));
}

// A safetensors file is the header's length in 8 bytes, a JSON header, and the tensors' bytes.
class Fixture {
  public:
    explicit Fixture(const char *path) {
        std::ifstream file(path, std::ios::binary);
        uint64_t length = 0;
        if (!file.read(reinterpret_cast<char *>(&length), 8)) throw std::runtime_error(path);
        header.resize(length);
        file.read(&header[0], length);
        bytes.assign(std::istreambuf_iterator<char>(file), {});
        if (number(after("\\\"format\\\":")) != 1) throw std::runtime_error("not format 1");
    }

    template <typename T> std::vector<T> tensor(const std::string &name) const {
        size_t entry = after("\"" + name + "\":{"), offsets = after("\"data_offsets\":[", entry);
        if (number(after("\"dtype\":\"F", entry)) != 8 * sizeof(T)) throw std::runtime_error(name);
        size_t begin = number(offsets), end = number(after(",", offsets));
        if (begin > end || end > bytes.size()) throw std::runtime_error("truncated");
        std::vector<T> values((end - begin) / sizeof(T));
        std::memcpy(values.data(), bytes.data() + begin, values.size() * sizeof(T));
        return values;
    }

    // How many elements of a result have a bound that is tight enough to prove something.
    size_t checked(const std::string &name) const {
        return number(after("\\\"" + name + "\\\":", after("\\\"checked\\\":")));
    }

  private:
    std::string header, bytes;

    size_t after(const std::string &text, size_t start = 0) const {
        size_t at = header.find(text, start);
        if (at == std::string::npos) throw std::runtime_error("the header lacks " + text);
        return at + text.size();
    }
    size_t number(size_t at) const { return std::stoull(header.substr(at, 24)); }
};

static size_t failures(const Fixture &file, const std::string &name, const std::vector<float> &got) {
    auto expected = file.tensor<double>(name + ".expected");
    auto bound = file.tensor<double>(name + ".bound");
    size_t count = 0;
    for (size_t i = 0; i < expected.size(); i++)
        count += !(std::isinf(bound[i]) || std::abs(got.at(i) - expected[i]) <= bound[i]);
    return count;
}

int main(int argc, char **argv) {
    size_t checked = 0, failed = 0;
    for (int k = 1; k < argc; k++) {
        Fixture file(argv[k]);
        auto x = file.tensor<float>("input.0"), grad = file.tensor<float>("cotangent.1.0");
        std::vector<float> y(x.size()), dx(x.size());
        for (size_t i = 0; i < x.size(); i++) {
            y[i] = silu(x[i]);
            dx[i] = silu_backward(grad.at(i), x[i]);
        }
        failed += failures(file, "value.0", y) + failures(file, "grad.1.input.0", dx);
        checked += file.checked("grad.1.input.0");
    }
    std::printf("%zu gradient elements checked, %zu failures\n", checked, failed);
    return failed || !checked;
}
