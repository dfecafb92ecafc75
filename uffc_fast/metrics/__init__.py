"""Scores of a result against its photo: PSNR and SSIM, LPIPS, FID and U-IDS."""
