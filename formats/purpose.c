#include "formats/purpose.h"

#include <string.h>

#include "base/path.h"
#include "formats/match.h"
#include "formats/names.h"
#include "formats/words.h"

#define METRIC_WORDS                                                                        \
    "acc|accuracy|loss|score|metric|error|err|f1|auc|auroc|m?ap|m?iou|dice|bleu|rouge|ppl|" \
    "perplexity|[wc]er|reward|return|psnr|ssim|fid|r?mse|mae|nll|top[-_]?[15]"
#define SETTING_WORDS                                                                          \
    "lr|rate|wd|decay|dropout|drop|beta\\d?|alpha|gamma|lambda|eps|momentum|temp|temperature|" \
    "ratio|ema|clip|kl|v|version|samples|epoch"

#define EXTENSIONS "(?:\\.[a-z][a-z\\d]*)*"

#define SETTING WORD(SETTING_WORDS) "[-_=]?\\d+\\.\\d+"
#define TIME_OF_DAY "\\d\\d[-:]\\d\\d[-:]\\d\\d\\.\\d{3,}"
#define METRIC \
    "(?<![a-z])(?:val|valid|test|train|eval)?(?:" METRIC_WORDS ")[-_=]?-?\\d+(?![a-z\\d])"
#define DIVERGED "=-?(?:nan|inf)(?![a-z])"
/* With one digit after the point, a number in mid-name is a model's version: llama-3.1-8b. */
#define FRACTION "(?:=-?\\d+\\.\\d+|(?<![\\d.])0\\.\\d+|\\d\\.\\d\\d+)(?![a-df-z\\d])"
#define LAST_FRACTION "[-_]\\d+\\.\\d" EXTENSIONS "\\z"
/* What matches before (*SKIP) is passed over. */
#define SCORE                                                                         \
    "(?:" SETTING "|" TIME_OF_DAY ")(*SKIP)(*FAIL)|" METRIC "|" DIVERGED "|" FRACTION \
    "|" LAST_FRACTION

#define NEWEST_WORDS "last|latest|newest|current|recent|resume"
#define ROLLING_WORDS NEWEST_WORDS "|checkpoint|ckpt|chkpt|snapshot"
#define NEUTRAL_WORDS "model|weights|state|train|training|most"
/* Lightning's -v1, or a rank. */
#define ROLLING_END "(?:[-_](?:v|" RANK_WORDS ")[-_]?\\d+)*" EXTENSIONS

bool name_is_best(const char *name)
{
    return match_whole(".*((?<![a-z])|model)best.*", name);
}

bool name_is_curated(const char *path)
{
    g_autofree char *member = g_strndup(path, strcspn(path, "/"));
    const char *name = name_is_tensor_file(path_name(path)) ? path : member;
    return name_is_best(name) || (g_regex_match(match_regex(SCORE), name, 0, NULL) &&
                                  !match_whole(".*[-_]last" ROLLING_END "(?:/.*)?", name));
}

bool name_is_rolling_save(const char *name)
{
    auto_numbering struct numbering numbering = {0};
    if (name_number(name, false, &numbering) || name_is_best(name) ||
        name_is_temporary_save(name, false) ||
        match_whole(
            ".*" WORD(
                "ema|swa|avg|averaged?|final|export|scheduler|scaler|rng|" OPTIMIZER_WORDS) ".*",
            name))
        return false;
    /* last_layer.pt and sam_checkpoint.pth are something else, unlike resnet_last.pt. */
    return match_whole("(?:(?:" NEUTRAL_WORDS ")[-_]?)*(?:" ROLLING_WORDS ")"
                       "(?:[-_]?(?:" ROLLING_WORDS "|" NEUTRAL_WORDS "))*" ROLLING_END
                       "|.*[-_.](?:last|latest)" ROLLING_END,
                       name);
}

bool name_is_split_by_metric(const char *path)
{
    return match_whole("([^/]+/)+[^/]+=[^/]+\\.ckpt", path) && !match_whole(".*\\.ckpt/.*", path);
}

bool name_is_piece_directory(const char *name)
{
    return match_whole("rank[-_]?\\d+|" OPTIMIZER_WORDS, name);
}
