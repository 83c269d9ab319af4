"""Speed, memory and scale, as ratios from one run. See docs/performance.md."""
