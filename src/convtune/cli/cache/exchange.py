"""convtune cache export and import."""

from argparse import Namespace
from collections import Counter

from convtune.cli.cache.listing import ID_LENGTH, readable
from convtune.cli.output import ExitCode, print_json, print_line, print_message
from convtune.cli.parser import UsageError
from convtune.core.files import replacing
from convtune.core.notices import say
from convtune.core.settings import Settings
from convtune.report.words import counted, size
from convtune.store import exchange, listing, rules
from convtune.store.exchange import Merge
from convtune.store.key import Machine


def export(options: Namespace, settings: Settings) -> int:
    folder, path = settings.cache_dir, options.file
    kinds = (listing.entries, listing.verdict_entries, listing.layout_entries)
    found = readable(entry for read in kinds for entry in read(folder))
    chosen = [entry for entry in found if not (options.this_machine and entry.stale)]
    contents = exchange.contents_of(chosen, rules.load(folder))
    text = exchange.text_of(contents)
    if str(path) == "-":
        print(text, end="")
        return ExitCode.OK
    try:
        # A slip such as `export train.py` must not cost that file.
        if path.exists() and not exchange.may_replace(path):
            raise UsageError(f"{path} exists and is not an export, so it is left as it is")
        with replacing(path) as draft:
            draft.write_text(text)
    except OSError as error:
        raise UsageError(f"cannot write {path}: {error.strerror}") from None
    if len(text) > exchange.MOST_BYTES:
        say(f"import takes at most {size(exchange.MOST_BYTES)}: prune, or use --this-machine")
    counts = {name: len(items) for name, items in vars(contents).items()}
    if options.json:
        print_json({"file": str(path), "bytes": len(text), **counts})
    else:
        parts = ", ".join(counted(count, name[:-1]) for name, count in counts.items())
        print_line(f"exported {parts} to {path} ({size(len(text))})")
    return ExitCode.OK


def merge(options: Namespace, settings: Settings) -> int:
    merged, keys = Merge(settings.cache_dir, options.overwrite), []
    try:
        for path in options.files:
            merged.add(contents := exchange.read(path))
            keys += [key for key, _ in contents.decisions if not key.is_inner]
    except exchange.InvalidExport as error:
        raise UsageError(f"{error}; nothing was imported") from None
    if not options.dry_run:
        merged.write()
    if stale := list(filter(None, map(Machine().why_stale, (key.environment for key in keys)))):
        count = f"{len(stale)} of {counted(len(keys), 'decision')}"
        print_message(f"{count} will not be used on this machine; the first was {stale[0]}")
    counts = Counter(outcome.action for outcome in merged.outcomes)
    if options.json:
        outcomes = [vars(outcome) | {"path": str(outcome.path)} for outcome in merged.outcomes]
        print_json({"dry_run": options.dry_run, "counts": counts, "outcomes": outcomes})
        return ExitCode.OK
    for outcome in merged.outcomes:
        if outcome.reason:
            name = outcome.path.stem[:ID_LENGTH]
            print_line(f"{outcome.action} {outcome.kind} {name}: {outcome.reason}")
    summary = ", ".join(f"{count} {action}" for action, count in counts.items()) or "nothing"
    print_line(f"{'would import' if options.dry_run else 'imported'}: {summary}")
    return ExitCode.OK
