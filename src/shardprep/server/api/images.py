"""Images come inside the request. Nothing that a request names is fetched or opened."""

import base64
import io
import re

from PIL import Image, ImageOps

from shardprep.server.api.errors import ApiError

MOST_IMAGES, MOST_PIXELS = 16, 50_000_000  # in one request
_FORMATS = ("PNG", "JPEG", "WEBP", "GIF")
_DATA_URL = re.compile(r"data:[^,]{0,100};base64,")


def decode_images(urls: list[str]) -> list[Image.Image]:
    too_much = f"A request may have {MOST_IMAGES} images, with {MOST_PIXELS:,} pixels in all."
    if len(urls) > MOST_IMAGES:
        raise ApiError(too_much, "messages")
    images, pixels = [], 0
    for url in urls:
        if not (start := _DATA_URL.match(url)):
            raise ApiError(
                "`image_url` must be a data URL, as in data:image/png;base64,... This server "
                "fetches no URL and reads no file.",
                "messages",
            )
        try:
            image = Image.open(io.BytesIO(base64.b64decode(url[start.end() :])), formats=_FORMATS)
            if (pixels := pixels + image.width * image.height) > MOST_PIXELS:
                raise ApiError(too_much, "messages")
            images.append(ImageOps.exif_transpose(image).convert("RGB"))
        except Image.DecompressionBombError:
            raise ApiError(too_much, "messages") from None
        except (OSError, ValueError, SyntaxError):
            formats = ", ".join(_FORMATS)
            raise ApiError(
                f"An `image_url` is damaged, or none of {formats}.", "messages"
            ) from None
    return images
