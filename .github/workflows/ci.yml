name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  ci:
    runs-on: ubuntu-24.04
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false

      - uses: actions/setup-python@v6
        with:
          python-version: "3.11"

      - name: Make room for two versions of torch, each with CUDA's libraries
        run: sudo rm -rf /usr/local/lib/android /usr/local/.ghcup /usr/share/dotnet /usr/share/swift

      # .ci/run would ask apt for chromium too, which on Ubuntu is a snap.
      - name: Install the programs that tests start
        run: |
          sudo apt-get update -qq
          sudo apt-get install -qq --yes --no-install-recommends prometheus redis-server iproute2 \
            qemu-user g++-aarch64-linux-gnu
          command -v chromium || sudo ln -s "$(command -v google-chrome)" /usr/local/bin/chromium

      - name: Let tests make user namespaces
        run: sudo sysctl kernel.apparmor_restrict_unprivileged_userns=0

      - name: Keep the tests' models between runs
        uses: actions/cache@v4
        with:
          path: ~/.cache/huggingface/hub
          key: models-${{ hashFiles('tests/models.py') }}
          restore-keys: models-

      # As root, since some tests start processes as another user.
      - run: sudo --preserve-env env "PATH=$PATH" .ci/run
