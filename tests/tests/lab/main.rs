//! The lab itself: a judge that is lenient would pass a faulty product.

mod fabric;
