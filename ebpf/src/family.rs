//! Instantiates the pipeline for each IP family.
//!
//! A family has headers ([`Ip`]) and maps of its own ([`Maps`]). All else is written once.
#![allow(unsafe_code)]

use crate::{ip::Ip, maps::Maps};

/// An IP family, named by the type of its addresses.
pub trait Family: Ip + Maps {}

impl<A: Ip + Maps> Family for A {}

/// Defines a global BPF function for each family.
///
/// The verifier checks a global function once, on its own, where it walks a static one again for
/// each way that leads to it. That keeps a program's cost at a few percent of the verifier's limit.
/// In return, an argument is a reference to plain data, which the verifier takes to be possibly
/// null, and the result is a number: `$null` if an argument is null. Such a function cannot be
/// generic, so the generic function that callers see picks the instance of its family.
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
            #[inline(always)]
            fn body<A: $crate::family::Family>(
                $($skb: &mut $crate::kernel::Skb,)? $($argument: $type),*
            ) -> $result $body

            $crate::family::global!(
                @instance "_v4" podlane_abi::Addr, $name($([$skb],)? $($argument: $type),*) -> $result, $null
            );
            #[cfg(feature = "ipv6")]
            $crate::family::global!(
                @instance "_v6" podlane_abi::Addr6, $name($([$skb],)? $($argument: $type),*) -> $result, $null
            );
            $null
        }
    };
    (
        @instance $suffix:literal $address:ty,
        $name:ident($([$skb:ident],)? $($argument:ident: $type:ty),*) -> $result:ty, $null:expr
    ) => {
        if core::any::TypeId::of::<A>() == core::any::TypeId::of::<$address>() {
            use $crate::family::Reference;
            type A = $address;

            #[inline(never)]
            #[unsafe(export_name = concat!(stringify!($name), $suffix))]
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
            // SAFETY: the caller's family is this one, so the casts change no type.
            return unsafe { $name($($skb.raw(),)? $($argument.into_raw().cast()),*) };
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
