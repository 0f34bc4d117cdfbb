#!/usr/bin/env bash
# Puts the programs that the telemetry tests run into one directory, and nothing anywhere else.
# A part that cannot be installed here is left out, and its tests are skipped.
set -euo pipefail
mkdir -p "$1"
cd "$1"

# Debian 13 has the first VictoriaMetrics that takes OTLP. It comes from the mirror that this machine already uses.
debian() {
  local mirror state=$PWD/apt
  mirror=$(apt-get indextargets --no-release-info --format '$(REPO_URI)' | grep '/debian/$' | sed -n 1p)
  mkdir -p "$state/lists/partial" "$state/cache/archives/partial"
  echo "deb [signed-by=/usr/share/keyrings/debian-archive-keyring.gpg] $mirror trixie main" >"$state/sources.list"
  local apt=(apt-get -qq -o "Dir::Etc::SourceList=$state/sources.list" -o Dir::Etc::SourceParts=-
    -o "Dir::State::Lists=$state/lists" -o "Dir::Cache=$state/cache" -o "APT::Sandbox::User=$(id -un)")
  "${apt[@]}" update
  (cd "$state" && "${apt[@]}" download victoria-metrics/trixie prometheus/trixie)
  for package in "$state"/*.deb; do dpkg-deb --extract "$package" debian; done
  rm -r "$state"
}

conda_forge() {
  rm -rf conda
  micromamba create --yes --quiet --prefix "$PWD/conda" --override-channels --channel conda-forge \
    otel-tui=0.7 docker-compose=5 tmux
}

traceql_parser() {
  npm install --silent --no-audit --no-fund --prefix "$PWD/npm" @grafana/lezer-traceql@1.0.0 @lezer/lr@1 @lezer/common@1
}

complete=true
for part in debian conda_forge traceql_parser; do
  # In the background, since a function that `if` or `||` tests would run on past its own errors.
  "$part" &
  wait $! || { complete=false; echo "could not install $part, so some tests will be skipped" >&2; }
done
if $complete; then touch .installed; fi
