/* CRC32C as S3 reports it: "123456789" gives 0xe3069283, and no bytes give 0. */
#pragma once

#include <stddef.h>
#include <stdint.h>

/* Given `crc` for some bytes, the CRC of those bytes followed by `data`. Start from 0. */
uint32_t crc32c_extend(uint32_t crc, const void *data, size_t length);
/* The CRC of two pieces joined, without reading either. */
uint32_t crc32c_join(uint32_t first, uint32_t second, uint64_t second_length);
