"""The only code that knows what earlier releases stored.

There are two such releases, named here by their commits: 0c775cb, the first, and baec5b2, which is 0.1.0. Both wrote
`format_version` 1 in every record. Nothing in this package writes to an old folder.

- `records` holds the version of each kind of record, and upgrades a record in memory as it is read.
- `runs` lets an old training run go on as it began.
- `hashes` computes the hashes that old duels and recipes were stored under.
- `duels` tells which items an old duel with --limit was played on.
- `prompts` normalises a prompt as the releases did, to match their holdouts and lineages.
- `chess` completes the weights of an old squares model.
- `files` recognises the files of a release that kept no list of what it wrote.
- `caches` recognises old entries in the caches.
"""
