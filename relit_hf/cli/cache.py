"""`relit cache`: show the size of the feature cache, or clear it."""

from argparse import ArgumentParser, Namespace

from .loading import set_up_pytorch


def add_arguments(parser: ArgumentParser) -> None:
    parser.add_argument("--clear", action="store_true", help="delete all cached features")


def run_command(args: Namespace) -> None:
    set_up_pytorch()
    from ..data.feature_cache import clear_cache, get_cache_directory, get_cache_size

    clear_cache()  # expired entries only
    size_megabytes = get_cache_size() / 1e6
    if args.clear:
        clear_cache(unused_days=None)
    action = "Cleared" if args.clear else "Holding"
    print(f"{action} {size_megabytes:,.1f} MB of cached features in {get_cache_directory()}")
