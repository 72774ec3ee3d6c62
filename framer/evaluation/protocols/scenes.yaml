# Synthetic scenes that are held out from training. They need no ROOT.
title: Generated scenes
layout: scenes
size: [64, 64]
clips: 100
