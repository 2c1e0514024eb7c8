// TFRecord framing: a length, its masked CRC32C, the payload, and its masked CRC32C.
#pragma once

#include <array>

#include "bytes.h"

#if defined(__x86_64__)
#include <nmmintrin.h>
#elif defined(__ARM_FEATURE_CRC32)
#include <arm_acle.h>
#endif

namespace records {

constexpr uint32_t kPolynomial = 0x82F63B78u;

inline uint32_t portable_crc32c(Bytes data) {
  // Row k gives the effect of a byte that k more bytes follow, so that eight go at a time.
  static const auto table = [] {
    std::array<std::array<uint32_t, 256>, 8> rows;
    for (uint32_t byte = 0; byte < 256; ++byte) {
      uint32_t crc = byte;
      for (auto& row : rows) {
        for (int bit = 0; bit < 8; ++bit) crc = crc >> 1 ^ (crc & 1 ? kPolynomial : 0);
        row[byte] = crc;
      }
    }
    return rows;
  }();
  uint32_t crc = ~0u;
  for (; data.size() >= 8; data.remove_prefix(8)) {
    const uint64_t word = load<uint64_t>(data.data()) ^ crc;
    crc = 0;
    for (int k = 0; k < 8; ++k) crc ^= table[7 - k][word >> 8 * k & 0xFF];
  }
  for (const uint8_t byte : data) crc = crc >> 8 ^ table[0][(crc ^ byte) & 0xFF];
  return ~crc;
}

#if defined(__x86_64__)
// The product of two polynomials, modulo CRC32C's. The top bit is the constant term.
constexpr uint32_t multiply(uint32_t a, uint32_t b) {
  uint32_t product = 0;
  for (; a; a <<= 1, b = b >> 1 ^ (b & 1) * kPolynomial) product ^= (a >> 31) * b;
  return product;
}

// What `bytes` zero bytes multiply a checksum by: x to the power of their bits. `bytes` is a power of two.
constexpr uint32_t shift_by(size_t bytes) {
  uint32_t power = 1u << (31 - 8);
  for (; bytes > 1; bytes /= 2) power = multiply(power, power);
  return power;
}

__attribute__((target("sse4.2"))) inline uint32_t hardware_crc32c(Bytes data) {
  // The instruction takes three cycles and can start in every one, so three lanes run at once.
  constexpr size_t kLane = 8192;
  constexpr uint32_t kShift = shift_by(kLane);
  uint64_t crc = ~0u;
  for (; data.size() >= 3 * kLane; data.remove_prefix(3 * kLane)) {
    uint64_t second = 0, third = 0;
    for (const char *at = data.data(), *end = at + kLane; at < end; at += 8) {
      crc = _mm_crc32_u64(crc, load<uint64_t>(at));
      second = _mm_crc32_u64(second, load<uint64_t>(at + kLane));
      third = _mm_crc32_u64(third, load<uint64_t>(at + 2 * kLane));
    }
    crc = multiply(multiply(crc, kShift) ^ second, kShift) ^ third;
  }
  for (; data.size() >= 8; data.remove_prefix(8)) crc = _mm_crc32_u64(crc, load<uint64_t>(data.data()));
  for (const uint8_t byte : data) crc = _mm_crc32_u8(crc, byte);
  return ~uint32_t(crc);
}
inline uint32_t crc32c(Bytes data) {
  return __builtin_cpu_supports("sse4.2") ? hardware_crc32c(data) : portable_crc32c(data);
}
#elif defined(__ARM_FEATURE_CRC32)
inline uint32_t crc32c(Bytes data) {
  uint32_t crc = ~0u;
  for (; data.size() >= 8; data.remove_prefix(8)) crc = __crc32cd(crc, load<uint64_t>(data.data()));
  for (const uint8_t byte : data) crc = __crc32cb(crc, byte);
  return ~crc;
}
#else
inline uint32_t crc32c(Bytes data) { return portable_crc32c(data); }
#endif

inline uint32_t masked_crc(Bytes data) {
  const uint32_t crc = crc32c(data);
  return (crc >> 15 | crc << 17) + 0xA282EAD8u;
}

constexpr size_t kFrameHead = 12, kFrameTail = 4;

// The payloads. The marks number those whose checksum is wrong: their lengths are sound, so the scan goes on.
inline Scan scan_tfrecord(Bytes data, bool at_end, uint64_t limit) {
  Scan scan;
  while (true) {
    const Bytes rest = data.substr(scan.consumed);
    uint64_t whole = kFrameHead;
    if (rest.size() >= kFrameHead) {
      if (masked_crc(rest.substr(0, 8)) != load<uint32_t>(&rest[8])) return scan.stopped(kBadHeader, scan.consumed);
      const auto size = load<uint64_t>(rest.data());
      if (size > limit) return scan.stopped(kTooLarge, size);
      whole += size + kFrameTail;
    }
    if (whole > rest.size()) {
      return at_end ? scan.stopped(rest.empty() ? kEnd : kCutOff, data.size()) : scan.stopped(kMore, whole);
    }
    const Bytes payload = rest.substr(kFrameHead, whole - kFrameHead - kFrameTail);
    if (masked_crc(payload) != load<uint32_t>(&rest[whole - kFrameTail])) scan.marks.push_back(scan.records.size());
    scan.records.push_back(payload);
    scan.consumed += whole;
  }
}

}  // namespace records
