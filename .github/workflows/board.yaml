# Checks the records that a pull request brings, and puts the board of results/ on GitHub Pages.
name: Board

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

jobs:
  build:
    runs-on: ubuntu-latest
    steps:
      - uses: actions/checkout@v5
        with:
          persist-credentials: false
      - uses: actions/setup-python@v6
        with:
          python-version-file: .python-version
      - run: python -m pip install --constraint requirements.lock --group board
      - id: examples
        uses: actions/cache@v5
        with:
          path: cache/examples
          key: examples-${{ hashFiles('results/models/**') }}
      # Making the audio examples needs torch and the corpora. If a download fails, the site is built without them.
      - if: github.event_name == 'push' && steps.examples.outputs.cache-hit != 'true'
        run: python -m pip install --constraint requirements.lock --editable . && semibreve board --published --audio
        continue-on-error: true
      - run: python -m semibreve publish --check && python -m semibreve board --published --pdf
        env:
          PYTHONPATH: src
      - uses: actions/upload-pages-artifact@v5
        with:
          path: public

  deploy:
    if: github.event_name == 'push'
    needs: build
    runs-on: ubuntu-latest
    concurrency: pages
    permissions:
      pages: write
      id-token: write
    environment:
      name: github-pages
      url: ${{ steps.pages.outputs.page_url }}
    steps:
      - id: pages
        uses: actions/deploy-pages@v5
