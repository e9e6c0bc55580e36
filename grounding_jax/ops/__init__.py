"""Operations on boxes and masks: IoU, NMS, box voting, tiling and average precision."""
