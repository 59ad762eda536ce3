//! Instantiates the pipeline for the IP family that this object is built for.
//!
//! A family has headers ([`Ip`]) and maps of its own ([`Maps`]). All else is written once.
#![allow(unsafe_code)]

use crate::{ip::Ip, maps::Maps};

/// An IP family, named by the type of its addresses. Only [`crate::maps::Own`] has maps, so no other
/// type is one.
pub trait Family: Ip + Maps {}

impl<A: Ip + Maps> Family for A {}

/// Defines a global BPF function.
///
/// The verifier checks a global function once, on its own, where it walks a static one again for
/// each way that leads to it. That keeps a program's cost at a few percent of the verifier's limit.
/// In return, an argument is a reference to plain data, which the verifier takes to be possibly
/// null, and the result is a number: `$null` if an argument is null. Such a function cannot be
/// generic, so callers see a generic function that calls it.
macro_rules! global {
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident<A>($([$skb:ident],)? $($argument:ident: $type:ty),*) -> $result:ty,
        else $null:expr, $body:block
    ) => {
        $(#[$doc])*
        #[inline(always)]
        #[allow(unsafe_code)]
        $visibility fn $name<A: $crate::family::Family>(
            $($skb: &mut $crate::kernel::Skb,)? $($argument: $type),*
        ) -> $result {
            use $crate::family::Reference;

            #[inline(always)]
            fn body<A: $crate::family::Family>(
                $($skb: &mut $crate::kernel::Skb,)? $($argument: $type),*
            ) -> $result $body

            {
                type A = $crate::maps::Own;

                #[inline(never)]
                #[unsafe(no_mangle)]
                unsafe extern "C" fn $name(
                    $($skb: *mut aya_ebpf::bindings::__sk_buff,)? $($argument: <$type as Reference>::Raw),*
                ) -> $result {
                    // SAFETY: the caller has lent its `Skb` for the length of the call.
                    $(let $skb = &mut unsafe { $crate::kernel::Skb::new($skb) };)?
                    $(
                        // SAFETY: the caller passes a reference of this type.
                        let Some($argument) = (unsafe { <$type>::from_raw($argument) }) else { return $null };
                    )*
                    body::<A>($($skb,)? $($argument),*)
                }
                // SAFETY: there is no other family, so the casts change no type.
                unsafe { $name($($skb.raw(),)? $($argument.into_raw().cast()),*) }
            }
        }
    };
    // This one is the same for every family.
    (
        $(#[$doc:meta])*
        $visibility:vis fn $name:ident($([$skb:ident],)? $($argument:ident: $type:ty),*) -> $result:ty,
        else $null:expr, $body:block
    ) => {
        $(#[$doc])*
        #[inline(always)]
        $visibility fn $name($($skb: &mut $crate::kernel::Skb,)? $($argument: $type),*) -> $result {
            global! {
                fn $name<A>($([$skb],)? $($argument: $type),*) -> $result, else $null, $body
            }
            $name::<$crate::maps::Own>($($skb,)? $($argument),*)
        }
    };
}
pub(crate) use global;

/// An argument of a [`global`] function, which the verifier wants to see as a pointer.
pub trait Reference: Sized {
    type Raw;

    fn into_raw(self) -> Self::Raw;

    /// # Safety
    ///
    /// `raw` is null, or was made from a `Self` that still lives.
    unsafe fn from_raw(raw: Self::Raw) -> Option<Self>;
}

impl<T> Reference for &T {
    type Raw = *const T;

    fn into_raw(self) -> *const T {
        self
    }

    unsafe fn from_raw(raw: *const T) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { raw.as_ref() }
    }
}

impl<T> Reference for &mut T {
    type Raw = *mut T;

    fn into_raw(self) -> *mut T {
        self
    }

    unsafe fn from_raw(raw: *mut T) -> Option<Self> {
        // SAFETY: the caller's promise.
        unsafe { raw.as_mut() }
    }
}
