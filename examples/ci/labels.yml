# A GitHub Actions workflow. Save it as .github/workflows/labels.yml, and commit baseline/ too.
name: labels
on:
  schedule:
    - cron: "0 6 * * 1"
  workflow_dispatch:
permissions:
  contents: read
jobs:
  gate:
    runs-on: self-hosted # any runner that reaches the model server
    timeout-minutes: 60
    env:
      MODEL_URL: ${{ secrets.MODEL_URL }}
      # A wheel's path, or git+URL. The name evalkit on PyPI is another project's.
      EVALKIT_SOURCE: ${{ vars.EVALKIT_SOURCE }}
    steps:
      - uses: actions/checkout@v4
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: pip install "$EVALKIT_SOURCE"
      - run: evalkit run --use baseline --backend "$MODEL_URL" -o candidate
      # It fails the job on a regression, and also where the gate is undecided.
      - run: evalkit gate baseline candidate -o gate.xml
      # Both hold rows and answers, which anyone who can read this repository can download.
      - if: always()
        uses: actions/upload-artifact@v4
        with:
          name: labels-${{ github.run_id }}
          path: |
            gate.xml
            candidate
