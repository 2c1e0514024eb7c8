// Walks the markers of JPEG files, and decodes nothing.
#include <cstring>

#include "kernel.h"

namespace {

enum Kind : int64_t { kOther, kDamaged, kComplex, kBaseline };

// HEADER of torch_poc.native.images, which says what the fields mean.
struct Header {
  int64_t kind = kOther, height = 0, width = 0, channels = 0, orientation = 1, height_at = 0;
};

int64_t big_endian(const uint8_t* p) { return p[0] << 8 | p[1]; }

// The orientation in the first directory of an EXIF block, or 1.
int64_t orientation(const uint8_t* tiff, int64_t size) {
  const auto number = [&](int64_t at, int bytes) {
    int64_t value = 0;
    if (at + bytes > size) return value;
    for (int i = 0; i < bytes; ++i) value = value << 8 | tiff[at + (*tiff == 'M' ? i : bytes - 1 - i)];
    return value;
  };
  const int64_t directory = number(4, 4);
  for (int64_t at = directory + 2, end = at + 12 * number(directory, 2); at < end && at < size; at += 12) {
    if (number(at, 2) != 0x112) continue;
    const int64_t value = number(at + 8, number(at + 2, 2) == 4 ? 4 : 2);
    return 1 <= value && value <= 8 ? value : 1;
  }
  return 1;
}

// The hardware decoder accepts others too, such as grey that is sampled 2 x 2, but scrambles them.
bool usual_sampling(const uint8_t* factors, int64_t channels) {
  if (channels != 3) return factors[0] == 0x11;
  const int luma = factors[0];
  return (luma == 0x11 || luma == 0x12 || luma == 0x21 || luma == 0x22) && factors[3] == 0x11 && factors[6] == 0x11;
}

Header walk(const uint8_t* data, int64_t size) {
  Header header;
  if (size < 3 || data[0] != 0xFF || data[1] != 0xD8 || data[2] != 0xFF) return header;
  header.kind = kDamaged;
  int scans = 0;
  bool baseline = false, restarts = false, exif = false, rgb = false, junk = false;
  for (const uint8_t *p = data + 2, *end = data + size; end - p >= 2;) {
    junk |= !scans && *p != 0xFF;
    if (!(p = static_cast<const uint8_t*>(std::memchr(p, 0xFF, end - p - 1)))) break;
    const int marker = *++p;
    if (marker == 0xFF) continue;
    ++p;
    if (marker <= 1 || (0xD0 <= marker && marker <= 0xD7)) continue;  // Stuffing, or a marker with no segment.
    if (marker == 0xD9) {
      if (!scans || !header.height || !header.width) break;
      header.kind = baseline && scans == 1 && !rgb && !junk && header.channels ? kBaseline : kComplex;
      if (header.kind != kBaseline || restarts) header.height_at = 0;
      break;
    }
    if (marker < 0xC0 || marker == 0xD8 || end - p < 2 || big_endian(p) < 2 || big_endian(p) > end - p) break;
    const uint8_t* body = p + 2;
    const int64_t length = big_endian(p) - 2;
    p = body + length;
    if (marker <= 0xCF && marker != 0xC4 && marker != 0xC8 && marker != 0xCC) {
      if (header.height_at || length < 9) break;
      header.height = big_endian(body + 1), header.width = big_endian(body + 3), header.height_at = body + 1 - data;
      header.channels = body[0] == 8 && (body[5] == 1 || body[5] == 3) && marker % 4 != 3 ? body[5] : 0;
      baseline = marker == 0xC0 && length >= 6 + 3 * header.channels && usual_sampling(body + 7, header.channels);
      rgb |= body[6] == 'R';
    } else if (marker == 0xDA) {
      ++scans;
    } else if (marker == 0xDD) {
      restarts |= length >= 2 && big_endian(body);
    } else if (marker == 0xE1 && !exif && length >= 14 && !std::memcmp(body, "Exif\0", 6)) {
      exif = true, header.orientation = orientation(body + 6, length - 6);
    } else if (marker == 0xEE && length >= 12 && !std::memcmp(body, "Adobe", 5)) {
      rgb |= body[11] == 0;
    }
  }
  return header;
}

// `spans` has the address and the size of each file.
void jpeg_headers(Tensor headers, Tensor spans) {
  const int64_t count = spans.numel() / 2;
  STD_TORCH_CHECK(headers.numel() == count * int64_t{sizeof(Header)}, "expected a header for each file");
  Header* header = reinterpret_cast<Header*>(values<uint8_t>(headers));
  const int64_t* span = values<int64_t>(spans);
  for (int64_t i = 0; i < count; ++i) header[i] = walk(reinterpret_cast<const uint8_t*>(span[2 * i]), span[2 * i + 1]);
}

}  // namespace

STABLE_TORCH_LIBRARY_FRAGMENT(torch_poc, m) {
  m.def("jpeg_headers(Tensor(a!) headers, Tensor spans) -> ()");
}
STABLE_TORCH_LIBRARY_IMPL(torch_poc, CPU, m) { m.impl("jpeg_headers", TORCH_BOX(&jpeg_headers)); }
