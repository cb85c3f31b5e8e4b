"""What the launches of a GPU's separable or dense filter have."""


def features(launches):
    found = {launch.variant.name for launch in launches} | ({"passes"} if launches[1:] else set())
    for launch in launches:
        name, form = launch.variant.name, launch.variant.constants[0]
        if name in ("fused", "dense"):
            has = {
                "vectors": form.arrays[0].lanes > 1,
                "exchanges": form.exchanges,
                "channels": form.channels > 1,
                "looped": any(taps.looped for taps in form.taps),
                "walks" if name == "fused" else "blocks": form.staged_often,
                "scales": form.pad_factors,
                "compensated": form.compensated,
                "batch-first": form.batch_first,
            }
            found |= {feature for feature, is_there in has.items() if is_there}
    return found
