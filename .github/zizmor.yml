rules:
  unpinned-uses:
    config:
      policies:
        # The examples follow the major tag. Everything else is pinned to a commit.
        OWNER/stillsane: ref-pin
        "*": hash-pin
  self-repository:
    # The self-test is meant to run the files that were checked out.
    ignore: [self-test.yml]
