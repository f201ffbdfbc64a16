/* What cuFile could reach by DMA, judged for one file. `ckptfs doctor` uses this too, so it needs
 * nothing else of the loader. */
#pragma once

struct storage {
    unsigned kinds;       /* the bits of cuFile's `dstatusflags`, any of which would reach it */
    const char *obstacle; /* if there are none, why; static */
};

struct storage storage_of(int fd);
