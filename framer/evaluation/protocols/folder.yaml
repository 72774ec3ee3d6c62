# Any directory of videos or frame directories, at their original size. Set the gap with --gap.
title: Your clips
